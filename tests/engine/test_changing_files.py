"""A job's model is fixed when it loads, whatever happens to its files."""

import os
import shutil
import signal

import pytest
import tiny
from hosts import eventually
from safetensors.numpy import load_file, save, save_file
from serving import SPLITS, serving
from train.tuning import TEXTS, random_start, write_data

PATH = "/v1/completions"
REQUEST = {"prompt": "b", "max_tokens": 8, "logprobs": 2}


def negated(path):
    return save({name: -data for name, data in load_file(path).items()}, {"format": "pt"})


def replace(path):
    path.with_name("new").write_bytes(negated(path))
    path.with_name("new").replace(path)


def rewrite_with_its_old_time(path):
    before = path.stat()
    path.write_bytes(negated(path))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def scores(server):
    return server.json(PATH, REQUEST)["choices"][0]["logprobs"]


def restart_last_rank(server):
    restarts = server.metric("restarts_total")
    os.kill(server.json("/status")["ranks"][-1]["pid"], signal.SIGKILL)
    eventually(lambda: server.metric("restarts_total") > restarts, 60)


@pytest.fixture
def model(tiny_copy, tmp_path, monkeypatch):
    monkeypatch.setenv("YOKE_CACHE", str(tmp_path / "cache"))
    return tiny_copy("llama", text=True, ends=True)


@pytest.mark.parametrize("split", ["pipeline", "tensor"])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: replace(model / "model.safetensors"),
        lambda model: tiny.edit_config(model, rms_norm_eps=0.5),
        shutil.rmtree,
    ],
    ids=["weights", "config", "deleted"],
)
def test_a_restarted_rank_gets_the_model_that_the_job_loaded(model, split, change):
    with serving(model, *SPLITS[split], "--prompt-cache-size", 0) as server:
        expected = scores(server)
        change(model)
        restart_last_rank(server)
        assert scores(server) == expected


def test_and_its_adapter(model, tmp_path):
    factors, _ = random_start(model, write_data(tmp_path / "data", train=TEXTS), tmp_path)
    adapter = tmp_path / "first"
    save_file(factors, adapter / "adapters.safetensors")
    with serving(model, "--ranks", 2, "--adapter-path", adapter, "--prompt-cache-size", 0) as server:
        expected = scores(server)
        save_file({name: 2 * data for name, data in factors.items()}, adapter / "new")
        (adapter / "new").replace(adapter / "adapters.safetensors")
        restart_last_rank(server)
        assert scores(server) == expected


@pytest.mark.full
def test_weights_that_were_overwritten_in_place_are_never_mixed_in(model):
    with serving(model, "--ranks", 2) as server:
        scores(server)
        rewrite_with_its_old_time(model / "model.safetensors")
        os.kill(server.json("/status")["ranks"][1]["pid"], signal.SIGKILL)
        assert "model.safetensors has changed since this job opened it" in server.refusal(PATH, REQUEST, 503)
