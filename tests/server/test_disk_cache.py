"""The prefix cache on disk, which outlives the server."""

import json
import os
import random
import resource
import signal
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import tiny
from hosts import eventually
from safetensors.numpy import load_file, save_file
from serving import ask, serving
from support import yoke

PATH, PAGE = "/v1/completions", 64
LONG = {"max_position_embeddings": 8192}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("YOKE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "prefixes-1"


@pytest.fixture
def model(tiny_model):
    return tiny_model("llama", text=True, **LONG)


def cached_server(model, *flags, **options):
    return serving(model, "--threads", 1, *flags, disk_cache=True, **options)


def prompt_of(seed, length):
    chance = random.Random(seed)
    return [chance.randrange(100) for _ in range(length)]


def files_in(cache):
    return sorted(cache.glob("*.kv"))


@pytest.mark.parametrize(
    "family",
    ["llama", "qwen3_5", "muse_spark", "deepseek_v3"]
    + [pytest.param(name, marks=pytest.mark.full) for name in tiny.LATER],
)
def test_a_restarted_server_on_another_split_gives_the_same_reply_from_the_disk(tiny_model, cache, family):
    model, prompt = tiny_model(family, text=True, **LONG), prompt_of(0, 5 * PAGE + 9)
    with cached_server(model, "--precise") as server:
        expected, _ = ask(server, prompt)
        longer, _ = ask(server, prompt + prompt_of(1, 100), max_tokens=4)
    with cached_server(model, "--precise", "--ranks", 2, "--pipeline") as server:
        assert ask(server, prompt) == (expected, 5 * PAGE)
        assert ask(server, prompt + prompt_of(1, 100), max_tokens=4) == (longer, 6 * PAGE)
        assert server.metric("disk_cached_tokens_total") >= 6 * PAGE
    with cached_server(model, "--precise", "--ranks", 2, "--split", "tensor") as server:
        assert ask(server, prompt) == (pytest.approx(expected, abs=1e-3), 5 * PAGE)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in files_in(cache)}
    assert modes == {0o600} and stat.S_IMODE(cache.stat().st_mode) == 0o700


@pytest.mark.parametrize("family", ["qwen3_5", "muse_spark"])
def test_a_prompt_that_branches_off_goes_on_from_the_last_state_or_window_on_disk(tiny_model, cache, family):
    model, common = tiny_model(family, text=True, **LONG), prompt_of(0, 35 * PAGE)
    with cached_server(model) as server:
        ask(server, common + prompt_of(1, 700))
    with cached_server(model) as server, serving(model) as cold:
        prompt = common + prompt_of(2, 10)
        assert ask(server, prompt) == (ask(cold, prompt)[0], 32 * PAGE)


@pytest.mark.parametrize("flags", [["--kv-bits", 4], ["--device", "emulator"], ["--draft-model"]], ids=str)
def test_other_kinds_of_kv_cache(model, cache, flags):
    """A draft model that is the model itself is always right, if it has its own KV cache back."""
    flags = [*flags, model, "--always-guess", "--num-draft-tokens", 3] if len(flags) == 1 else flags
    replies = []
    for _ in range(2):
        with cached_server(model, *flags) as server:
            replies.append(ask(server, prompt_of(0, 2 * PAGE + 1)))
            speculation = server.json("/status")["speculation"]
    assert replies[1] == (pytest.approx(replies[0][0], abs=0.02 * ("emulator" in flags)), 2 * PAGE)
    assert "--draft-model" not in flags or speculation["accepted_tokens"] == speculation["guessed_tokens"] > 0


def test_whatever_changes_the_kv_cache_is_a_miss(tiny_copy, cache):
    model, prompt = tiny_copy("llama", text=True, **LONG), prompt_of(0, 200)

    def cached(*flags):
        with cached_server(model, *flags) as server:
            return ask(server, prompt)[1]

    assert (cached(), cached()) == (0, 192)
    assert cached("--kv-bits", 8) == cached("--precise") == cached("--quantize", "affine8") == 0
    assert cached("--no-disk-cache") == cached("--prompt-cache-size", 0) == 0
    tiny.edit_config(model, rms_norm_eps=0.0123)
    assert cached() == 0
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][prompt[0], 0] += 1
    save_file(weights, model / "model.safetensors")
    assert (cached(), cached()) == (0, 192)
    removed = json.loads(yoke("clear_cache", "--json").stdout)["removed_bytes"]
    assert removed > 0 and not files_in(cache) and cached() == 0


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "muse_spark"])
def test_a_damaged_or_missing_file_is_a_miss(tiny_model, cache, family):
    model, prompt, chance = (
        tiny_model(family, text=True, **LONG),
        prompt_of(0, 4 * PAGE + 3),
        random.Random(1),
    )
    with cached_server(model, "--prompt-cache-size", 1) as server:
        expected, _ = ask(server, prompt)
    damages = [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data[:-1] + bytes(byte ^ 1 for byte in data[-1:]),
        lambda data: bytes(len(data)),
        lambda data: max((path.read_bytes() for path in files_in(cache)), key=data.__ne__),
    ]
    counts = set()
    for damage in damages:
        for path in chance.sample(files_in(cache), 2):
            path.write_bytes(damage(path.read_bytes()))
        with cached_server(model) as server:
            reply, cached = ask(server, prompt)
        assert reply == expected
        counts.add(cached)
    assert min(counts) < 4 * PAGE


def test_it_keeps_within_its_size_and_drops_the_ends_of_prompts_first(model, cache):
    with cached_server(model) as server:
        ask(server, prompt_of(0, PAGE + 1))
    limit = 20 * files_in(cache)[0].stat().st_size
    with cached_server(model, "--disk-cache-bytes", limit) as server:
        ask(server, prompt_of(1, 60 * PAGE))
    assert limit / 2 < sum(path.stat().st_size for path in files_in(cache)) <= limit
    with cached_server(model) as server:
        assert ask(server, prompt_of(1, 60 * PAGE))[1] >= 10 * PAGE


def test_a_disk_that_takes_nothing_is_no_error(model, cache):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    with cached_server(model, preexec_fn=limit_files) as server:
        assert ask(server, prompt_of(0, 300))[0] == ask(server, prompt_of(0, 300))[0]
    assert not files_in(cache) and not list((cache / "incoming").iterdir())
    with cached_server(model, env=os.environ | {"YOKE_CACHE": os.devnull}) as server:
        assert ask(server, prompt_of(0, 300))[1] == 0


def test_an_evicted_prefix_and_a_lost_ranks_come_back_from_the_disk(model, cache):
    with cached_server(model, "--ranks", 2, "--prompt-cache-size", 1) as server:
        expected, _ = ask(server, prompt_of(0, 1000))
        eventually(lambda: len(files_in(cache)) == 15)
        ask(server, prompt_of(1, 100))
        assert ask(server, prompt_of(0, 1000)) == (expected, 15 * PAGE)
        os.kill(server.json("/status")["ranks"][1]["pid"], signal.SIGKILL)
        assert ask(server, prompt_of(0, 1000)) == (expected, 15 * PAGE)
        assert server.metric("disk_cached_tokens_total") == 30 * PAGE


@pytest.mark.races
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_kills_at_random_moments_among_many_requests_never_give_a_wrong_token(tiny_model, cache, family):
    model, chance = tiny_model(family, text=True, **LONG), random.Random(3)
    prompts = [prompt_of(seed % 3, 600)[: 200 + 50 * seed] + prompt_of(9 + seed, 130) for seed in range(8)]
    with serving(model) as server:
        expected = [ask(server, prompt)[0] for prompt in prompts]
    for turn in range(int(os.environ.get("DISK_KILLS", 4))):
        with cached_server(model, "--ranks", 1 + turn % 2, "--prompt-cache-size", 2) as server:
            with ThreadPoolExecutor(4) as pool:
                assert [reply for reply, _ in pool.map(lambda each: ask(server, each), prompts)] == expected
            prompts.append(prompt_of(100 + turn, 900))
            with closing(server.send(PATH, {"prompt": prompts[-1], "max_tokens": 8})):
                time.sleep(chance.uniform(0, 0.08))
                os.kill(server.json("/status")["ranks"][0]["pid"], signal.SIGKILL)
            server.process.wait()
        with serving(model) as cold:
            expected.append(ask(cold, prompts[-1])[0])
