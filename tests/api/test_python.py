"""The Python package, against mlx-lm and the program."""

import ctypes
import json
import os
import random
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import metadata
from unittest import mock

import numpy as np
import psutil
import pytest
import tiny
import yoke
from hosts import eventually, two_hosts  # noqa: F401
from running import Running
from support import ROOT, assert_same, logits, run, yoke_json
from yoke import _library
from yoke.models.cache import load_prompt_cache, make_prompt_cache, save_prompt_cache, trim_prompt_cache
from yoke.sample_utils import make_logits_processors, make_sampler

PATH = {"PYTHONPATH": str(ROOT / "python")}
PROMPT = "Once upon a time"


@pytest.fixture(scope="module")
def folder(tiny_model):
    return tiny_model("llama", text=True, max_position_embeddings=1 << 20)


@pytest.fixture(
    scope="module", params=[{}, {"ranks": 2, "split": "pipeline"}, {"ranks": 2, "split": "tensor"}], ids=str
)
def loaded(folder, request):
    model, tokenizer = yoke.load(folder, disk_cache_bytes=0, **request.param)
    with model:
        yield (
            model,
            tokenizer,
            [word for name, value in request.param.items() for word in (f"--{name}", value)],
        )


def tokens_of(model, tokenizer, prompt=PROMPT, max_tokens=12, **options):
    return [
        response.token for response in yoke.stream_generate(model, tokenizer, prompt, max_tokens, **options)
    ]


def python(script, *arguments, **options):
    return run(sys.executable, "-c", script, *arguments, env=PATH, **options)


def test_the_declarations_are_those_of_the_headers(tmp_path):
    lines = [f'#include "yoke/{header}.h"' for header in ("convert", "engine", "plan", "train")]
    claims = []
    for name, value in vars(_library).items():
        if isinstance(value, type) and issubclass(value, ctypes.Structure):
            struct = value.__name__
            claims.append(f"sizeof({struct}) == {ctypes.sizeof(value)}")
            for field, kind in value._fields_:
                claims.append(f"offsetof({struct}, {field}) == {getattr(value, field).offset}")
                claims.append(f"sizeof((({struct} *)0)->{field}) == {ctypes.sizeof(kind)}")
        elif isinstance(value, int) and name.isupper():
            claims.append(f"YOKE_{name} == {value}")
    (tmp_path / "claims.c").write_text("\n".join(lines + [f'_Static_assert({one}, "");' for one in claims]))
    run("cc", "-std=c11", "-fsyntax-only", "-I", ROOT / "include", tmp_path / "claims.c")
    assert len(claims) > 200 and f'version = "{yoke.__version__}"' in (ROOT / "pyproject.toml").read_text()


def test_text_and_logits_are_the_programs(loaded, folder):
    model, tokenizer, flags = loaded
    assert len(model.status()["ranks"]) == 1 + bool(flags)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": PROMPT}], add_generation_prompt=True)
    words = ["generate", "--model", folder, "-p", PROMPT, "-m", 30, *flags]
    responses = list(yoke.stream_generate(model, tokenizer, prompt, 30))
    expected = yoke_json(*words, "--temp", 0)
    assert [r.token for r in responses] == expected["tokens"] and "".join(
        r.text for r in responses
    ) == expected["text"]
    assert [(r.generation_tokens, r.finish_reason) for r in responses[-2:]] == [(29, None), (30, "length")]
    sampled = tokens_of(model, tokenizer, prompt, 30, sampler=make_sampler(0.9, top_k=9), seed=5)
    assert (
        sampled == yoke_json(*words, "--temp", 0.9, "--top-k", 9, "--seed", 5)["tokens"] != expected["tokens"]
    )
    rows = model(np.array([tiny.TOKENS, tiny.TOKENS[::-1]]))
    assert_same(rows[0], logits(folder, tiny.TOKENS, *flags))
    assert_same(rows[1], model(tiny.TOKENS[::-1]))


def test_callables_and_built_in_sampling_mix(loaded):
    model, tokenizer, _ = loaded
    greedy, sampler = tokens_of(model, tokenizer), make_sampler(1.5, top_p=0.9)
    penalties = make_logits_processors({greedy[0]: -9}, repetition_penalty=1.7, frequency_penalty=0.4)
    histories = []

    def watch(tokens, logits):
        histories.append(tokens.tolist())
        return logits

    def likeliest(logprobs):
        assert np.exp(logprobs).sum() == pytest.approx(1, abs=1e-4)
        return logprobs.argmax(axis=-1)

    assert tokens_of(model, tokenizer, sampler=likeliest, logits_processors=[watch]) == greedy
    assert histories == [tokenizer.encode(PROMPT) + greedy[:count] for count in range(12)]
    penalised = tokens_of(model, tokenizer, logits_processors=penalties)
    assert tokens_of(model, tokenizer, logits_processors=penalties, sampler=likeliest) == penalised != greedy
    options = {"sampler": sampler, "seed": 1}
    assert tokens_of(model, tokenizer, logits_processors=[*penalties, watch], **options) == tokens_of(
        model, tokenizer, logits_processors=penalties, **options
    )
    spelled = iter("é🌞".encode())
    ids = {byte: token for byte, token in zip("é🌞".encode(), tokenizer.encode("é🌞"), strict=True)}
    assert (
        yoke.generate(model, tokenizer, PROMPT, max_tokens=6, sampler=lambda _: ids[next(spelled)]) == "é🌞"
    )
    with pytest.raises(ValueError, match="outside the model's vocabulary"):
        tokens_of(model, tokenizer, sampler=lambda _: 2**32)
    with pytest.raises(ZeroDivisionError):
        tokens_of(model, tokenizer, sampler=lambda _: 1 / 0)
    eventually(lambda: model.status()["running"] == 0)


def test_a_batch_and_threads_give_what_each_prompt_does_alone(loaded):
    model, tokenizer, _ = loaded
    chance = random.Random(0)
    prompts = [chance.choices(range(256), k=chance.randint(1, 90)) for _ in range(130)]
    limits = [chance.randint(1, 9) for _ in prompts]
    with ThreadPoolExecutor(8) as pool:
        alone = list(
            pool.map(lambda prompt, limit: tokens_of(model, tokenizer, prompt, limit), prompts, limits)
        )
    wanted = {"return_token_ids": True, "return_logprobs": True, "return_prompt_caches": True}
    batch = yoke.batch_generate(model, tokenizer, prompts, max_tokens=limits, **wanted)
    assert batch.token_ids == alone and batch.texts == [tokenizer.decode(reply) for reply in alone]
    assert batch.stats.generation_tokens == sum(limits) and batch.caches[7].tokens == prompts[7] + alone[7]
    last = model(prompts[0])[-1]
    assert batch.logprobs[0][0] == pytest.approx(last.max() - np.log(np.exp(last).sum()), abs=1e-4)


def test_a_stop_token_ends_a_reply(folder):
    model, tokenizer = yoke.load(folder, disk_cache_bytes=0)
    greedy = tokens_of(model, tokenizer)
    tokenizer.add_eos_token(greedy[4])
    count = greedy.index(greedy[4])
    *_, last = responses = list(yoke.stream_generate(model, tokenizer, PROMPT))
    assert [r.token for r in responses] == greedy[: count + 1] and last.finish_reason == "stop"
    assert yoke.batch_generate(model, tokenizer, [PROMPT], return_token_ids=True).token_ids == [
        greedy[:count]
    ]


def test_a_saved_prompt_cache_spares_the_prefill_after_a_new_load(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("YOKE_CACHE", str(tmp_path / "cache"))
    path, progress = tmp_path / "saved", []
    model, tokenizer = yoke.load(folder)
    with model:
        cache = make_prompt_cache(model)
        first = tokens_of(
            model,
            tokenizer,
            PROMPT * 40,
            prompt_cache=cache,
            prompt_progress_callback=lambda *a: progress.append(a),
        )
        assert cache.tokens == tokenizer.encode(PROMPT * 40) + first and progress[-1] == (640, 640)
        assert trim_prompt_cache(cache, 2) == 2
        expected = tokens_of(model, tokenizer, cache.tokens + tokenizer.encode("More"))
        for _ in range(2):
            save_prompt_cache(path, cache, {"note": "kept"})
    model, tokenizer = yoke.load(folder)
    cache, notes = load_prompt_cache(path, return_metadata=True)
    assert tokens_of(model, tokenizer, "More", prompt_cache=cache) == expected and notes == {"note": "kept"}
    eventually(lambda: model.status()["counters"]["disk_cached_tokens"] == 640)
    path.write_text("notes")
    with pytest.raises(ValueError, match="not a prompt cache"):
        save_prompt_cache(path, cache)
    assert path.read_text() == "notes"


def test_errors_name_their_causes(folder, tiny_model, tmp_path):
    for settings, kind, cause in [
        ({"quantise": "nvfp4"}, TypeError, "quantise"),
        ({"quantize": "int4"}, yoke.YokeError, "int4"),
        ({"threads": -2}, ValueError, "threads"),
        ({"ranks": 2, "memory_limit": 1000}, yoke.YokeError, "fit"),
        ({"hosts": ["other.invalid", "localhost"]}, yoke.YokeError, "this machine first among the hosts$"),
        ({"hostfile": tmp_path / "absent.json"}, yoke.YokeError, "absent.json"),
        ({"model_config": {"rope_theta": 1}}, TypeError, "rope_theta"),
    ]:
        with pytest.raises(kind, match=cause):
            yoke.load(folder, **settings)
    model, tokenizer = yoke.load(tiny_model("llama", text=True), disk_cache_bytes=0)
    with pytest.raises(yoke.ContextLengthError):
        yoke.generate(model, tokenizer, "x" * 10000)
    for prompt in [1.5], [2**40], [[1, 2]], [999], "":
        with pytest.raises(ValueError):
            yoke.generate(model, tokenizer, prompt)


def descendants():
    return psutil.Process().children(recursive=True)


def test_a_lost_rank_comes_back_and_closing_ends_all(folder):
    before = descendants()
    model, tokenizer = yoke.load(folder, ranks=2, split="tensor", disk_cache_bytes=0)
    expected = tokens_of(model, tokenizer, max_tokens=300)
    replies = yoke.stream_generate(model, tokenizer, PROMPT, 300)
    first = next(replies).token
    os.kill(model.status()["ranks"][1]["pid"], signal.SIGKILL)
    assert (
        [first, *(response.token for response in replies)]
        == expected
        == tokens_of(model, tokenizer, max_tokens=300)
    )
    suspended = yoke.stream_generate(model, tokenizer, PROMPT, -1)
    next(suspended)
    threading.Timer(0.2, model.close).start()
    with pytest.raises(yoke.YokeError):
        yoke.generate(model, tokenizer, PROMPT, max_tokens=-1)
    with pytest.raises(yoke.YokeError, match="closed"):
        next(suspended)
    eventually(lambda: descendants() == before)


ENDLESS = """
import sys, yoke
model, tokenizer = yoke.load(sys.argv[1], ranks=2, disk_cache_bytes=0)
try:
    print("started", flush=True)
    yoke.generate(model, tokenizer, "x" * 500000)
except KeyboardInterrupt:
    print(len(list(yoke.stream_generate(model, tokenizer, "Hello", 3))), "more")
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ctrl_c_interrupts_only_the_call_and_no_rank_outlives_the_script(folder, tmp_path, number):
    script = Running([sys.executable, "-c", ENDLESS, folder], tmp_path, env=os.environ | PATH)
    eventually(lambda: "started" in script.stdout)
    processes = psutil.Process(script.process.pid).children(recursive=True)
    os.killpg(script.process.pid, number)
    assert script.process.wait(30) == (0 if number == signal.SIGINT else -number), script.stderr
    assert ("3 more" in script.stdout) == (number == signal.SIGINT) and len(processes) > 2
    eventually(
        lambda: not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in processes)
    )


CLUSTER = """
import json, sys, yoke
model, tokenizer = yoke.load(sys.argv[1], split="tensor", disk_cache_bytes=0, hosts=sys.argv[2:] or None)
tokens = [response.token for response in yoke.stream_generate(model, tokenizer, "Hello", 9)]
print(json.dumps([tokens, model.status()["ranks"]]))
"""


def test_a_script_over_ssh_and_under_a_launcher(folder, two_hosts):  # noqa: F811
    variables = [f"{name}={value}" for name, value in PATH.items()]
    done = two_hosts.run("env", *variables, sys.executable, "-c", CLUSTER, folder, "localhost", "far")
    tokens, ranks = json.loads(done.stdout)
    assert ranks[1]["host"] == "far" and ranks[0]["links"][1].startswith("TCP")
    two_hosts.assert_idle()
    launched = two_hosts.yoke(
        "launch", "-p", 0, "-n", 2, "--env", *variables, "--", sys.executable, "-c", CLUSTER, folder
    )
    assert json.loads(launched.stdout)[0] == tokens


def test_convert_plan_and_train_do_what_the_commands_do(folder, tmp_path):
    with (
        mock.patch("huggingface_hub.create_repo", autospec=True),
        mock.patch("huggingface_hub.upload_folder", autospec=True) as upload,
    ):
        yoke.convert(folder, tmp_path / "ours", dtype="bfloat16", upload_repo="some/name")
    upload.assert_called_once_with(repo_id="some/name", folder_path=str(tmp_path / "ours"))
    yoke_json("convert", "--model", folder, "--mlx-path", tmp_path / "theirs", "--dtype", "bfloat16")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("ours", "theirs")}) == 1
    with pytest.raises(ValueError, match="exists"):
        yoke.convert(folder, tmp_path / "ours")

    planned = yoke.plan(folder, machines="2xm3-ultra", memory_limit=10**9)
    assert planned == yoke_json("plan", folder, "--machines", "2xm3-ultra", "--memory-limit", "1GB")
    assert len(yoke.plan(folder, ranks=2)["ranks"]) == 2

    (tmp_path / "train.jsonl").write_text(json.dumps({"text": "z" * 40}) + "\n")
    settings, events = {"iterations": 8, "batch_size": 1, "learning_rate": 0.01}, []
    with pytest.raises(ZeroDivisionError):
        yoke.train(
            folder, tmp_path, tmp_path / "tuned", lambda event: 1 / (3 - event["iteration"]), **settings
        )
    assert yoke.train(folder, tmp_path, tmp_path / "tuned", events.append, **settings)["trainable_parameters"]
    losses = [event["loss"] for event in events if event["kind"] == "loss"]
    assert "resumed" in [event["kind"] for event in events] and len(losses) == 5 and max(losses) < 1
    model, _ = yoke.load(folder, adapter_path=tmp_path / "tuned", disk_cache_bytes=0)
    assert_same(model(tiny.TOKENS), logits(folder, tiny.TOKENS, "--adapter-path", tmp_path / "tuned"))


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({}, []),
        ({"q_mode": "nvfp4"}, ["--q-mode", "nvfp4"]),
        (
            {"q_group_size": 32, "quant_predicate": "mixed_3_6"},
            ["--q-group-size", 32, "--quant-predicate", "mixed_3_6"],
        ),
    ],
)
def test_convert_quantises_as_the_command_does(tiny_model, tmp_path, options, flags):
    source = tiny_model("llama", aligned=True)
    yoke.convert(source, tmp_path / "ours", quantize=True, **options)
    yoke_json("convert", "--model", source, "--mlx-path", tmp_path / "theirs", "-q", *flags)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("ours", "theirs")}) == 1


LOADS = """
import ctypes, gc, json, psutil, sys, yoke
from yoke._library import struct
mallinfo = ctypes.CDLL(None).mallinfo2
mallinfo.restype = struct("mallinfo2", (ctypes.c_size_t, "a b c d mapped e f used g h"))
process, figures = psutil.Process(), []
for turn in range(1100):
    model, tokenizer = yoke.load(sys.argv[1], ranks=2 if turn % 100 == 50 else 1, threads=1)
    yoke.generate(model, tokenizer, "Hello", max_tokens=1)
    if turn % 2:
        model.close()
    del model, tokenizer
    if turn in (99, 1099):
        gc.collect()
        heap = mallinfo()
        counts = [sys.getallocatedblocks(), process.num_threads(), process.num_fds(), len(process.children())]
        figures.append([heap.used + heap.mapped, process.memory_info().rss, *counts])
print(json.dumps(figures))
"""


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc's count of the heap")
def test_a_thousand_loads_leak_nothing(tiny_model):
    """The least block that malloc gives has 32 bytes. What is resident also grows with fragmentation."""
    variables = PATH | {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    done = run(sys.executable, "-c", LOADS, tiny_model("llama", text=True), env=variables)
    heap, resident, objects, *rest = np.diff(json.loads(done.stdout), axis=0)[0]
    assert heap < 32 * 1000 and resident < 10 << 20 and objects < 1000 and max(rest) <= 0


SCRIPT = """
import json, sys
from mlx_lm import batch_generate, generate, load, stream_generate
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.sample_utils import make_logits_processors, make_sampler

model, tokenizer = load(sys.argv[1])
chats = [[{"role": "user", "content": text}] for text in ["Say hello.", "Name a city in Europe, né?"]]
first, second = (tokenizer.apply_chat_template(chat, add_generation_prompt=True) for chat in chats)
cache = make_prompt_cache(model)
stream = stream_generate(model, tokenizer, "The capital of France is", max_tokens=8, sampler=make_sampler(0))
penalties = make_logits_processors({1: 1.0}, repetition_penalty=1.5)
print(json.dumps([
    first,
    tokenizer.apply_chat_template(chats[1], tokenize=False),
    [tokenizer.decode(second), tokenizer.decode(second, skip_special_tokens=True)],
    tokenizer.encode("a <|im_end|>"),
    [tokenizer.eos_token, tokenizer.eos_token_id, tokenizer.bos_token, tokenizer.chat_template],
    generate(model, tokenizer, second, max_tokens=24, prompt_cache=cache),
    generate(model, tokenizer, first[-12:], max_tokens=8, prompt_cache=cache),
    generate(model, tokenizer, "One, one, one, one,", max_tokens=6, logits_processors=penalties),
    [(response.token, response.generation_tokens, response.finish_reason) for response in stream],
    batch_generate(model, tokenizer, [first, second], max_tokens=[5, 9]).texts,
]))
"""


def test_one_script_gives_the_same_under_mlx_lm(real_model, tmp_path):
    yoke.convert(real_model, tmp_path / "f32", dtype="float32")
    ours = python(SCRIPT.replace("mlx_lm", "yoke"), tmp_path / "f32").stdout
    assert json.loads(ours) == json.loads(python(SCRIPT, tmp_path / "f32", timeout=900).stdout)


def test_the_scripts_of_both_readmes_run(real_model, tmp_path):
    def scripts(text):
        return re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)

    theirs = [one for one in scripts(metadata("mlx-lm").get_payload()) if "from mlx_lm import" in one]
    assert len(theirs) >= 3
    for script in theirs + scripts((ROOT / "README.md").read_text()):
        script = re.sub(
            r'"[\w-]+/(Mistral|SmolLM2)[\w.-]+"', f'"{real_model}"', script.replace("mlx_lm", "yoke")
        )
        done = python(script.replace(", upload_repo=upload_repo", ""), cwd=tmp_path)
        assert len(done.stdout) > 20 or (tmp_path / "mlx_model/model.safetensors").exists()
