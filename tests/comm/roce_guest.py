"""Real verbs without the hardware: Linux's soft-RoCE in a QEMU guest.

The guest runs this computer's programs from a read-only view of its files, and can write to one folder. It
has no network card. Inside are two switches, and each of five ranks has a device on both, so every pair has
two cables. The processor is emulated, so speeds mean nothing. Its `ssh` reaches the HOSTS, which are the
guest itself with only the devices of one rank.

Debian's kernel package is downloaded and unpacked into the build folder once. It is never installed.
"""

import json
import lzma
import platform
import re
import shlex
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import BUILD, run

RANKS, CABLES = 5, 2
HOSTS = ["ash", "elm"]
DEVICES = [(rank, cable) for rank in range(RANKS) for cable in range(CABLES)]
MODULES = "virtio_pci 9pnet_virtio 9p veth bridge sch_netem crc32_generic rdma_rxe"
UNUSED = "sound drivers/gpu drivers/media drivers/scsi drivers/usb drivers/net/*/* drivers/infiniband/hw"
PROGRAMS = ["qemu-system-x86_64", "busybox", "apt-get", "dpkg-deb", "ip", "rdma", "tc"]
PATH = "/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin"

# There is one processor, since two spin on each other's locks whenever this computer is busy.
# The emulator copies memory a byte at a time for ERMS, and walks each level of page tables. It translates
# code anew for each address that it is loaded at, and is slow to read any clock but the processor's.
PROCESSOR = "max,-erms,-fsrm,-la57"
KERNEL_FLAGS = "console=ttyS0 quiet panic=-1 mitigations=off init_on_alloc=0 norandmaps tsc=reliable"
KERNEL_FLAGS += " cryptomgr.notests transparent_hugepage=never"

SSH = """#!/bin/sh
while [ "$1" != -- ]; do shift; done
exec unshare --mount sh -c "mount --bind /dev/$2 /dev/infiniband && $3"
"""

INIT = """#!/busybox sh
for module in /*.ko; do /busybox insmod $module; done
share() {{ /busybox mount -t 9p -o trans=virtio,msize=524288,$3 $1 /host$2; }}
share root / ro,cache=loose
share work {folder} rw,cache=mmap
/busybox mount -t proc none /host/proc
/busybox mount -t sysfs none /host/sys
/busybox mount -t devtmpfs none /host/dev
/busybox mkdir /host/dev/shm
PATH={folder}:{path} TMPDIR=/dev/shm GNUTLS_NO_IMPLICIT_INIT=1 /busybox chroot /host /bin/sh {folder}/script
/busybox sync
/busybox poweroff -f
"""


def archive(files):
    """An initramfs: cpio's "newc" format. A content of None makes a folder."""
    data = b""
    for number, (name, content) in enumerate([*files.items(), ("TRAILER!!!", b"")], 1):
        mode = 0o40755 if content is None else 0o100755
        fields = [number, mode, 0, 0, 1, 0, len(content or b""), 0, 0, 0, 0, len(name) + 1, 0]
        for part in [f"070701{''.join(f'{field:08x}' for field in fields)}{name}\0".encode(), content or b""]:
            data += part + bytes(-len(part) % 4)
    return data


def modules_in_order(tree):
    """Each after those that it needs. One that is absent is built into the kernel."""
    paths = {path.name.split(".")[0].replace("-", "_"): path for path in tree.rglob("*.ko*")}
    ordered = {}

    def add(name):
        if name in paths and name not in ordered:
            code = paths[name].read_bytes()
            code = lzma.decompress(code) if paths[name].suffix == ".xz" else code
            for need in re.search(rb"\0depends=([^\0]*)", code)[1].decode().replace("-", "_").split(","):
                add(need)
            ordered[name] = code

    for name in MODULES.split():
        add(name)
    return {f"{number:02}-{name}.ko": code for number, (name, code) in enumerate(ordered.items())}


def unpacked(image):
    """QEMU also boots the ELF file inside a kernel's image, which the guest would take seconds to unpack."""
    start = image.find(b"\xfd7zXZ\0\0")
    return lzma.LZMADecompressor().decompress(image[start:]) if start >= 0 else image


def kernel():
    """The folder with `linux` and `modules.cpio`."""
    cache = BUILD / "guest-kernel"
    if (cache / "modules.cpio").exists():
        return cache
    cache.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        listing = run("apt-cache", "depends", "linux-image-amd64", status=None, env={"LC_ALL": "C"}).stdout
        package = re.search(r"Depends: (linux-image-\S+)", listing)
        done = package and run("apt-get", "download", package[1], cwd=scratch, status=None)
        if not done or done.returncode != 0:
            pytest.skip(f"needs Debian's kernel package, linux-image-amd64: {done and done.stderr}")
        tree = Path(scratch) / "tree"
        tree.mkdir()
        unpack = 'dpkg-deb --fsys-tarfile ../*.deb | tar -x "$@"'
        run("sh", "-c", unpack, "sh", *[f"--exclude=kernel/{part}" for part in UNUSED.split()], cwd=tree)
        (cache / "linux").write_bytes(unpacked(next(tree.rglob("vmlinuz*")).read_bytes()))
        (tree / "modules.cpio").write_bytes(archive(modules_in_order(tree)))
        (tree / "modules.cpio").rename(cache / "modules.cpio")
    return cache


def mac(rank, cable):
    return f"02:00:00:00:0{cable}:0{rank}"


def neighbours(rank, cable):
    return [
        f"neighbour replace 10.88.{cable}.{peer + 1} lladdr {mac(peer, cable)} dev card{rank}_{cable}"
        for peer in range(RANKS)
    ]


def network():
    """This kernel's soft-RoCE knows only one namespace, in which every address is local. So what the guest
    sends to the switches' networks is routed as if it were not. Neighbours are known from the
    start, since soft-RoCE waits a second for each that it has to ask for."""
    ip = ["link set lo up", "rule add priority 2 table local", "rule delete priority 0"]
    ip += ["rule add priority 1 iif lo to 10.88.0.0/16 table main"]
    ip += [f"link add switch{cable} mtu 4200 up type bridge mcast_snooping 0" for cable in range(CABLES)]
    for rank, cable in DEVICES:
        name = f"{rank}_{cable}"
        ip += [f"link add card{name} mtu 4200 type veth peer name jack{name} mtu 4200"]
        ip += [f"link set card{name} address {mac(rank, cable)} up"]
        ip += [f"link set jack{name} master switch{cable} up"]
        ip += [f"address add 10.88.{cable}.{rank + 1}/24 dev card{name}"]
        ip += neighbours(rank, cable)
    settings = ["ipv4/conf/all/accept_local", "ipv4/conf/all/arp_ignore", "ipv6/conf/default/disable_ipv6"]
    lines = [f"echo 1 >/proc/sys/net/{setting}" for setting in settings] + [batch("ip", ip)]
    return [*lines, batch("rdma", [f"link add rxe{r}_{c} type rxe netdev card{r}_{c}" for r, c in DEVICES])]


def plug(rank, cable):
    """Commands that bring a card back up, which has forgotten its neighbours."""
    return batch("ip", [f"link set card{rank}_{cable} up", *neighbours(rank, cable)])


def hosts():
    """The verbs library leaves out a device whose file is missing. Those are numbered as they were added."""
    lines = [f"mkdir /dev/{name}" for name in HOSTS]
    for number, (rank, _) in enumerate(DEVICES[: len(HOSTS) * CABLES]):
        lines += [f"cp -a /dev/infiniband/uverbs{number} /dev/{HOSTS[rank]}"]
    return lines


def batch(program, lines):
    return "\n".join([f"{program} -b - <<END", *lines, "END"])


def hostfile(folder, ranks, both=True):
    """Unless each pair has `both` cables, the pairs take turns between the switches."""

    def entry(rank, peer):
        return [f"rxe{rank}_{cable}" for cable in range(CABLES) if both or cable == (rank + peer) % CABLES]

    def row(rank):
        return [None if peer == rank else entry(rank, peer) for peer in range(ranks)]

    path = folder / f"hosts-{ranks}.json"
    path.write_text(json.dumps([{"ssh": "127.0.0.1", "rdma": row(rank)} for rank in range(ranks)]))
    return path


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    sent: dict  # bytes, by (rank, cable)
    lost: int  # packets


def read_outcome(folder, name):
    def read(ending):
        return (folder / f"{name}.{ending}").read_text(errors="replace")

    queues = {queue["dev"]: queue for queue in json.loads(read("queues"))}
    cards = {(rank, cable): queues[f"card{rank}_{cable}"] for rank, cable in DEVICES}
    sent = {device: queue["bytes"] for device, queue in cards.items()}
    lost = sum(queue["drops"] for queue in cards.values())
    return Outcome(int(read("status")), read("out"), read("err"), sent, lost)


def require_rig():
    missing = [name for name in PROGRAMS if not shutil.which(name, path=PATH)]
    if platform.machine() != "x86_64" or missing or not Path("/etc/libibverbs.d/rxe.driver").exists():
        pytest.skip("needs Debian on x86-64, and `scripts/packages.sh install rdma network guest`")
    if run("ldd", shutil.which("busybox", path=PATH), status=None).returncode == 0:
        pytest.skip("needs a static busybox: install busybox-static")


def run_in_guest(folder, commands, seconds=120):
    """Boots once, and runs `commands`, {name: (percentage of packets lost, words)}, for `seconds` each at
    most. Returns their outcomes by name."""
    require_rig()
    lines = [
        "set -e",
        f"cd {shlex.quote(str(folder))}",
        "ulimit -l unlimited",
        *network(),
        *hosts(),
        "set +e",
    ]
    cards = [f"card{rank}_{cable}" for rank, cable in DEVICES]
    for name, (loss, words) in commands.items():
        lines += [
            batch("tc", [f"qdisc add dev {card} root netem limit 100000 loss {loss}%" for card in cards]),
            f"timeout -k 5 {seconds} {shlex.join(map(str, words))} </dev/null >{name}.out 2>{name}.err",
            f"echo $? >{name}.status; tc -json -statistics qdisc >{name}.queues",
            batch("tc", [f"qdisc delete dev {card} root" for card in cards]),
        ]
    (folder / "script").write_text("\n".join(lines) + "\n")
    (folder / "ssh").write_text(SSH)
    (folder / "ssh").chmod(0o755)

    cache = kernel()
    init = INIT.format(folder=shlex.quote(str(folder)), path=PATH).encode()
    busybox = Path(shutil.which("busybox", path=PATH)).read_bytes()
    ours = archive({"init": init, "busybox": busybox, "host": None})
    (folder / "initrd").write_bytes((cache / "modules.cpio").read_bytes() + ours)
    share = "local,security_model=none,multidevs=remap"
    console = run(
        *["qemu-system-x86_64", "-accel", "tcg", "-cpu", PROCESSOR, "-smp", 1, "-m", 768, "-no-reboot"],
        *["-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio"],
        *["-kernel", cache / "linux", "-initrd", folder / "initrd"],
        *["-append", KERNEL_FLAGS],
        *["-virtfs", f"{share},mount_tag=root,path=/,readonly=on"],
        *["-virtfs", f"{share},mount_tag=work,path={str(folder).replace(',', ',,')}"],
        timeout=120 + seconds * len(commands),
    ).stdout
    assert all((folder / f"{name}.queues").exists() for name in commands), console
    return {name: read_outcome(folder, name) for name in commands}
