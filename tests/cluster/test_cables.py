"""What the launcher makes of a hostfile's "rdma" rows."""

import json
import os
import sys

import pytest
from comm.rdma_shim import Cabling
from support import needs_second_loopback, run, yoke

SHOW = 'echo "$MLX_RANK $MLX_JACCL_COORDINATOR ${MLX_JACCL_RING-mesh} $(cat "$MLX_IBV_DEVICES")'
SHOW += ' ${MLX_HOSTFILE-no TCP}"'


def launch(path, *flags, script="true", **options):
    return yoke("launch", "-p", 0, "--hostfile", path, *flags, "--", "sh", "-c", script, **options)


@pytest.mark.parametrize("ring", [False, True])
def test_the_environment_is_that_of_mlx_launch(tmp_path, ring):
    pytest.importorskip("mlx.core")
    cabling = Cabling(tmp_path, 4, 2 if ring else 1, ring=ring)
    flags = ["--hostfile", cabling.hostfile, "-p", 21020 + os.getpid() % 9000, "--", "sh", "-c", SHOW]
    main = "from mlx._distributed_utils.launch import main; main()"
    expected = run(sys.executable, "-c", main, *flags, env={"TMPDIR": str(tmp_path)}).stdout.splitlines()
    assert len(expected) == 4
    lines = yoke("launch", *flags).stdout.splitlines()
    # The files hold JSON, in which spaces mean nothing.
    assert sorted(line.replace(" ", "") for line in lines) == sorted(e.replace(" ", "") for e in expected)


@needs_second_loopback
def test_ranks_learn_the_backend_and_every_address_and_no_file_is_left(tmp_path):
    cabling = Cabling(tmp_path, 2)
    cabling.hosts[1]["ips"].append("127.0.0.2")
    script = '[ $MLX_RANK = 1 ] || echo "$YOKE_BACKEND ${MLX_IBV_DEVICES:+cables} '
    script += '$(cat $MLX_HOSTFILE $YOKE_ADDRESSES)"'
    (tmp_path / "files").mkdir()
    env = {"TMPDIR": str(tmp_path / "files"), "MLX_IBV_DEVICES": "/of/another/job"}
    for flags, start in [([], "jaccl cables "), (["--backend", "ring"], "ring  ")]:
        line = launch(cabling.hostfile, *flags, script=script, env=env).stdout
        assert line.startswith(start)
        assert [len(addresses) for addresses in json.loads(line.removeprefix(start))] == [1, 2]
    assert list((tmp_path / "files").iterdir()) == []


def hostfile(folder, rows):
    hosts = [
        {"ssh": name, "rdma": row} for name, row in zip(["ash", "elm", "oak", "yew"], rows, strict=False)
    ]
    (folder / "hosts.json").write_text(json.dumps(hosts))
    return folder / "hosts.json"


@pytest.mark.parametrize("backend", ["auto", "jaccl", "jaccl-ring"])
@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (
            [[None, "a"], [None, None]],
            "rdma[1] of rank 0 on ash has a one-sided cable, a: rdma[0] of rank 1 on elm",
        ),
        ([[None, "a"], [["b", "c"], None]], "rdma[0] of rank 1 on elm has a one-sided cable, c"),
        (
            [[None, "a"], ["b"]],
            '"rdma" of rank 1 on elm must list an entry for each of the 2 ranks, but lists 1',
        ),
        ([[None, "a", "b"], ["b", None]], "on ash must list an entry for each of the 2 ranks, but lists 3"),
        ([[None, "a"], None], "on elm must list an entry for each of the 2 ranks, but lists 0"),
        ([[None, "a"], ["b", "c"]], "rdma[1] of rank 1 on elm is the rank's own"),
        ([[None, 2], ["b", None]], "rdma[1] of rank 0 on ash must be null, a device"),
        ([[None, [""]], ["b", None]], "rdma[1] of rank 0 on ash must be null, a device"),
        ([[None, list("abcdefghi")], ["b", None]], "on ash lists more than 8 cables"),
        ([[None, ["a"] * 6], [list("abcdef"), None]], "on ash names a, as more than 5 of its cables do"),
    ],
)
def test_a_bad_matrix_is_refused_before_any_host_is_called(tmp_path, backend, rows, words):
    error = launch(hostfile(tmp_path, rows), "--backend", backend, env={"PATH": ""}, status=1).stderr
    assert "hosts.json" in error and words in error


@pytest.mark.parametrize(
    ("backend", "words"),
    [
        ("jaccl", "rdma[2] of rank 0 on ash lists no cable to oak"),
        ("jaccl-ring", "yew lists no cable to ash"),
    ],
)
def test_a_missing_cable_is_named(tmp_path, backend, words):
    line = [[f"to{peer}" if abs(peer - rank) == 1 else None for peer in range(4)] for rank in range(4)]
    assert words in launch(hostfile(tmp_path, line), "--backend", backend, env={"PATH": ""}, status=1).stderr


@pytest.mark.parametrize("backend", ["auto", "jaccl"])
def test_an_unknown_device_is_refused_by_its_host(tmp_path, backend):
    cabling = Cabling(tmp_path, 2, 2, apart=True)
    cabling.hosts[1]["rdma"][0][1] = "rdma_en9"
    done = launch(cabling.hostfile, "--backend", backend, script="echo ran", status=1)
    assert (
        "rank 1 on Localhost: rdma[0] of the hostfile: there is no RDMA device rdma_en9, only " in done.stderr
    )
    assert done.stdout == ""
