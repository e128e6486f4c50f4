"""Jobs over Open MPI, started by mpirun itself or through --backend mpi."""

import ctypes.util
import json
import shutil
import sys

import pytest
from hosts import FAR, two_hosts  # noqa: F401
from support import MPI_ON_LOOPBACK, YOKE, run, tool, yoke, yoke_json

pytestmark = [pytest.mark.full, pytest.mark.skipif(not shutil.which("ompi_info"), reason="needs Open MPI")]

CONFORMANCE = tool("comm/tool_conformance")


@pytest.fixture(autouse=True)
def on_this_computer(monkeypatch):
    for name, value in MPI_ON_LOOPBACK.items():
        monkeypatch.setenv(name, value)


def mpirun(ranks, *command, **options):
    return run("mpirun", "--oversubscribe", "-n", ranks, *command, **options)


@pytest.mark.parametrize(("ranks", "carrier"), [(2, "tcp"), (3, "memory"), (4, "tcp"), (5, "memory")])
def test_conformance(ranks, carrier):
    env = {"OMPI_MCA_btl": "self,tcp"} if carrier == "tcp" else {}
    output = mpirun(ranks, CONFORMANCE, "--largest", 256 << 20, env=env).stdout
    assert output.count(" passed") == ranks and output.count(": MPI\n") == ranks * (ranks - 1)


@pytest.mark.parametrize(
    ("ranks", "scene", "words"),
    [
        (3, "exchange", "is local rank 2 of 3"),
        (2, "farewell", "it left the job"),
        (3, "ignore", ""),
        (2, "refusals", "sent no message within 0.01 s"),
    ],
)
def test_threads_deadlines_and_leaving(ranks, scene, words):
    assert words in mpirun(ranks, tool("comm/tool_group"), scene).stdout


def test_ranks_on_two_hosts_keep_the_order_of_the_list(two_hosts, monkeypatch):  # noqa: F811
    for name in ["btl", "oob"]:
        monkeypatch.setenv(f"OMPI_MCA_{name}_tcp_if_include", "cable")
    monkeypatch.setenv("OMPI_MCA_btl", "self,tcp")
    flags = ["launch", "--backend", "mpi", "--hosts", f"{FAR},localhost,{FAR}", "--"]
    script = 'echo "$OMPI_COMM_WORLD_RANK $(readlink /proc/self/ns/net)"'
    places = [two_hosts.far, two_hosts.near, two_hosts.far]
    expected = [f"{rank} {place.identity}" for rank, place in enumerate(places)]
    assert sorted(two_hosts.yoke(*flags, "sh", "-c", script).stdout.splitlines()) == expected
    assert two_hosts.yoke(*flags, CONFORMANCE, "--largest", 100_000).stdout.count(" passed") == 3


@pytest.fixture
def generate(tiny_model):
    model = tiny_model("llama", text=True)
    return ["generate", "--model", model, "-p", "Hello", "-m", 24, "--temp", 1, "--seed", 1]


def test_a_model_generates_the_same_tokens_as_on_one_rank(generate):
    expected = yoke_json(*generate)["tokens"]
    assert len(set(expected)) > 5
    for result in [
        json.loads(mpirun(2, YOKE, *generate, "--split", "pipeline", "--json").stdout),
        yoke_json(*generate, "--split", "pipeline", "--ranks", 3, "--backend", "mpi"),
    ]:
        assert result["tokens"] == expected and len(result["ranks"]) > 1


def test_launch_hands_mpirun_its_hosts_variables_and_arguments(tmp_path):
    path = tmp_path / "hosts.json"
    path.write_text(json.dumps({"backend": "mpi", "envs": ["A=a b"], "hosts": [{"ssh": "localhost"}] * 3}))
    flags = ["--hostfile", path, "--cwd", tmp_path, "--mpi-arg", "-x 'B=c d' -x C=e\\ f", "--mpi-arg=-x D=g"]
    script = 'echo "$OMPI_COMM_WORLD_RANK,$YOKE_BACKEND,$A,$B,$C,$D,$(pwd),${MLX_RANK-}"'
    lines = yoke("launch", *flags, "--", "sh", "-c", script).stdout.splitlines()
    assert sorted(lines) == [f"{rank},mpi,a b,c d,e f,g,{tmp_path}," for rank in range(3)]
    assert "quote is left open" in yoke("launch", *flags, "--mpi-arg", "'", "true", status=1).stderr
    assert "needs Open MPI" in yoke("launch", *flags, "true", env={"PATH": str(tmp_path)}, status=1).stderr


def test_a_real_mlx_program_runs():
    pytest.importorskip("mlx.core")
    program = "import mlx.core as mx; print(mx.distributed.init(strict=True, backend='mpi').size())"
    assert yoke("launch", "--backend", "mpi", "-n", 2, sys.executable, "-c", program).stdout.count("2") == 2


def test_a_failure_of_rank_0_ends_the_job(generate):
    done = mpirun(2, YOKE, *generate, "--model", "/absent", status=1, timeout=60)
    assert "/absent" in done.stderr


def test_an_abandoned_job_does_not_wait_for_a_rank_that_never_ends():
    done = mpirun(
        2, tool("comm/tool_group"), "abandon", env={"YOKE_TIMEOUT": "1000"}, status=None, timeout=60
    )
    assert done.stdout == "joined\n" * 2 and done.returncode != 0


def test_what_cannot_work_is_refused_by_name(generate):
    assert "not ring" in mpirun(2, YOKE, *generate, "--backend", "ring", status=1).stderr
    absent = {"OMPI_COMM_WORLD_SIZE": "2", "MLX_MPI_LIBNAME": "/absent/libmpi.so"}
    assert "/absent/libmpi.so" in yoke(*generate, env=absent, status=1).stderr
    foreign = absent | {"MLX_MPI_LIBNAME": ctypes.util.find_library("m")}
    assert "is not Open MPI" in yoke(*generate, env=foreign, status=1).stderr
    assert "srun --mpi=pmix" in yoke(*generate, env={"SLURM_STEP_NUM_TASKS": "2"}, status=1).stderr
    assert "Open MPI sees 1" in yoke(*generate, env={"PMI_SIZE": "2"}, status=1).stderr
