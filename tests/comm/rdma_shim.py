"""RDMA cables between the ranks of this computer, on a strict stand-in for Apple's verbs library (shim/).

    from comm.rdma_shim import Cabling

    def test_over_rdma(tmp_path):
        mesh = Cabling(tmp_path, ranks=4, cables=2)
        yoke("generate", "--model", model, "--hostfile", mesh.hostfile, "--split", "tensor")
        assert all(meter.bytes for meter in mesh.meters().values())

The hostfile names the backend and carries the shim's variables, `mesh.env`, so it is all that a job needs. A
proxy that breaks one of Apple's rules fails the test. The test is skipped if yoke was built without verbs.

The stand-in takes the forms of Apple's technical note, and refuses the others. Quirks change that:

| Quirk | The driver |
|---|---|
| remote-access | wants remote access flags on memory and queue pairs |
| late-receives | refuses receives before the state RTS |
| mtu-1024 | wants that MTU |
| source-gid-1 | has its IPv4 address in GID 2, but sends only from GID 1 |
| no-ipv4 | has only link-local GIDs |
| silent | accepts a route that it dislikes, and loses its packets |
| no-events, mute-events | has no completion channels, or never sends an event through them |
| shallow | grants queues of 40 frames |
| no-flow-control | drops a send that finds no receive, as RoCE does |
| port-2 | has two ports, of which the second is active |
| stale, bridge | refuses every route, as before a restart or with the Thunderbolt Bridge on |
| down, busy | has its port down, or no queue pair left |

SHIM_HOST=RANK gives a process only that rank's devices, and SHIM_UNPLUGGED=RANK has those that face it down.
"""

import json
import struct
import tempfile
from collections import namedtuple
from pathlib import Path

import pytest
from support import LOOPBACK_ADVICE, YOKE, has_loopbacks, tool

LIBRARY = tool("comm/libverbs_shim.so")
SOUND, CUT, BROKEN, DOWN, UNPLUGGED, POWER_LOST, HUNG = range(7)
Meter = namedtuple("Meter", "fault packets bytes dropped damaged domains")
FOLDERS = []


def take_violations():
    """The rules that were broken since the last call."""
    records = [FOLDERS.pop() / "violation" for _ in list(FOLDERS)]
    return [record.read_text() for record in records if record.exists()]


class Cabling:
    """`cables` between every two ranks, or with `ring` between neighbours. `loss` and `damage` are shares of
    the packets. `apart` gives each rank an address and a spelling of localhost, as if on its own host."""

    def __init__(
        self, folder, ranks, cables=1, *, ring=False, apart=False, quirks="", loss=0, damage=0, seed=1
    ):
        if apart and not has_loopbacks(ranks):
            pytest.skip(LOOPBACK_ADVICE)
        if not LIBRARY.exists():
            pytest.skip("needs a build with infiniband/verbs.h")
        self.folder = Path(tempfile.mkdtemp(prefix="shim", dir=folder))
        settings = {"FOLDER": self.folder, "RANKS": ranks, "CABLES": cables, "QUIRKS": quirks}
        settings |= {"LOSS": loss, "DAMAGE": damage, "SEED": seed}
        self.env = {f"SHIM_{name}": str(value) for name, value in settings.items()}
        self.env |= {"YOKE_VERBS_LIBRARY": str(LIBRARY), "YOKE_RDMA_PROXY": "1", "YOKE_PROGRAM": str(YOKE)}
        FOLDERS.append(self.folder)
        self.backend = "jaccl-ring" if ring else "jaccl"

        def entry(rank, peer):
            if peer == rank or (ring and abs(peer - rank) not in (1, ranks - 1)):
                return None
            names = [f"rdma_{rank}_{peer}_{cable}" for cable in range(cables)]
            return names if cables > 1 else names[0]

        self.hosts = []
        for rank in range(ranks):
            name = "localhost"[:rank].upper() + "localhost"[rank:] if apart else "127.0.0.1"
            row = [entry(rank, peer) for peer in range(ranks)]
            self.hosts.append({"ssh": name, "ips": [f"127.0.0.{1 + rank * apart}"], "rdma": row})

    @property
    def hostfile(self):
        """Written anew, so a test may first change `hosts`, `backend` or `env`."""
        path = self.folder / "hosts.json"
        variables = [f"{name}={value}" for name, value in self.env.items()]
        path.write_text(json.dumps({"backend": self.backend, "envs": variables, "hosts": self.hosts}))
        return path

    def meters(self):
        """What each device that was opened has sent, by name: rdma_RANK_PEER_CABLE."""
        paths = sorted(self.folder.glob("rdma_*"))
        return {path.name: Meter(*struct.unpack("6Q", path.read_bytes())) for path in paths}

    def spoil(self, device, fault):
        """From now on a device's packets vanish (CUT), its sends fail (BROKEN), it is SOUND again, or it is
        DOWN, which also ends its queue pairs for good. shim/shim.h explains the other three."""
        (self.folder / device).touch()
        with (self.folder / device).open("r+b") as meter:
            meter.write(struct.pack("Q", fault))
