"""Without memory or disk, a command gives its usual result, or else exit 1, a message and no file.

YOKE_SWEEP=all fails every place that allocates in turn, and not a sample of them.
"""

import json
import os
import random
import re
import shutil

import pytest
from support import YOKE, run, tool

SHIM = tool("cli/libfail_alloc.so")
SAMPLE = 20
SCHEMA = '{"properties": {"a": {"type": "string", "pattern": "^[a-c]{2}$"}}, "required": ["a"]}'
REQUEST = {
    "messages": [{"role": "user", "content": "Héllo, this text is longer than a first buffer"}],
    "chat_template_kwargs": {"hint": "So"},
}
COMMANDS = {
    "tokenize": ["--messages", "-", "--chat-template-config", '{"other": 1}', "--json"],
    "generate": ["--prompt", "Hi", "-m", 12, "--json-schema", SCHEMA, "--threads", 2],
    "logits": ["--tokens", "1,2,3", "--output", "out", "--quantize", "affine4", "--threads", 1],
    "convert": ["--mlx-path", "out", "-q", "--q-mode", "nvfp4"],
    "plan": ["--machines", "2xdgx-spark", "--context", 100, "--json"],
}


@pytest.fixture
def model(tiny_model):
    return tiny_model("qwen3_moe", text=True, aligned=True, num_hidden_layers=2)


def files_in(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def outcome(command, model, folder, **variables):
    """The finished process, and what it left in an empty folder."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    words = YOKE, command, "--model", model, *COMMANDS[command]
    # hwloc does not check its allocations, and crashes or hangs. docs/reference/limits.md says so.
    variables |= {"LD_PRELOAD": str(SHIM), "FAIL_ALLOC_SPARED": "libhwloc libjson-c"}
    done = run(*words, status=None, stdin=json.dumps(REQUEST), env=variables, cwd=folder, timeout=60)
    return done, files_in(folder)


def fault_of(done, files, usual, usual_files):
    if done.returncode == 0:
        return None if (done.stdout, files) == (usual.stdout, usual_files) else "another result"
    if done.returncode != 1:
        return f"exit {done.returncode}"
    if not re.search("^yoke: .*(memory|cannot start a thread)", done.stderr, re.MULTILINE):
        return "no word of memory"
    return f"left {sorted(files)}" if files and files != usual_files else None


@pytest.mark.skipif(not SHIM.exists(), reason="needs Linux, and a build without sanitizers")
@pytest.mark.parametrize("command", COMMANDS)
def test_a_failed_allocation(command, model, tmp_path):
    usual, usual_files = outcome(command, model, tmp_path / "run")
    assert usual.returncode == 0, usual.stderr
    places = range(1, int(re.search(r"places: (\d+)", usual.stderr)[1]) + 1)
    faults, failures = [], 0
    for place in places if os.environ.get("YOKE_SWEEP") else random.Random(1).sample(places, SAMPLE):
        for more in ({}, {"FAIL_ALLOC_FOREVER": "1"}):
            done, files = outcome(command, model, tmp_path / "run", FAIL_ALLOC_PLACE=str(place), **more)
            failures += done.returncode == 1
            if fault := fault_of(done, files, usual, usual_files):
                faults.append(f"place {place} {more}: {fault}\n{done.stderr}")
    assert not faults, "\n".join(faults)
    assert failures > SAMPLE / 2


@pytest.mark.parametrize(
    "words",
    [
        ["logits", "--tokens", "1,2,3", "--output"],
        ["logits", "--ranks", 2, "--backend", "ring", "--tokens", "1,2,3", "--output"],
        ["benchmark", "-p", 8, "-g", 2, "-n", 1, "--trace"],
        ["doctor", "--output"],
    ],
    ids=["logits", "two ranks", "trace", "hostfile"],
)
def test_a_full_disk_leaves_the_earlier_file(words, model, tmp_path):
    path = tmp_path / "out"
    blocks, more = (0, []) if words[0] == "doctor" else (1, ["--model", model])
    run(YOKE, *words, path, *more)
    earlier = path.read_bytes()
    done = run("sh", "-c", f'ulimit -f {blocks}; exec "$@"', "sh", YOKE, *words, path, *more, status=1)
    assert f"cannot write {path}" in done.stderr + done.stdout
    assert files_in(tmp_path) == {"out": earlier}
