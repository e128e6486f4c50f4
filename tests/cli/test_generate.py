"""generate, chat, tokenize and benchmark, on a tiny model whose tokens are bytes."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import tiny
from hosts import eventually
from support import YOKE, logits, yoke, yoke_json
from tokenizers import Tokenizer

COMMANDS = [
    "generate",
    "chat",
    "cache_prompt",
    "tokenize",
    "logits",
    "benchmark",
    "perplexity",
    "convert",
    "launch",
]


@pytest.fixture
def model(tiny_model):
    return tiny_model("llama", text=True)


def tokenizer_of(model):
    return Tokenizer.from_file(str(model / "tokenizer.json"))


def reply(model, *flags, **options):
    return yoke_json("generate", "--model", model, "-p", "Hello", "-m", 24, *flags, **options)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_and_usage_errors(command):
    assert command in yoke("--help").stdout
    assert f"yoke {command}" in yoke(command, "--help").stdout
    assert "--frobnicate" in yoke(command, "--frobnicate", status=2).stderr
    assert yoke(command, status=2).stdout == ""


@pytest.mark.parametrize(
    "flags", [["--temp", "-1"], ["--top-p", "2"], ["--ranks", "0"], ["--quantize", "q4"]]
)
def test_a_value_out_of_range_is_a_usage_error(model, flags):
    assert flags[0] in yoke("generate", "--model", model, *flags, status=2).stderr


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "muse_spark"])
def test_a_greedy_reply_follows_the_logits(tiny_model, name):
    model = tiny_model(name, text=True)
    result = reply(model, "--ranks", 2)
    prompt = tokenizer_of(model).encode("<user>Hello<end><assistant>").ids
    likeliest = logits(model, prompt + result["tokens"]).argmax(-1)
    assert result["tokens"] == likeliest[len(prompt) - 1 : -1].tolist()
    assert (len(result["tokens"]), result["finish_reason"]) == (24, "length") and len(
        set(result["tokens"])
    ) > 5
    assert min(result[key] for key in ["prompt_tps", "generation_tps", "ttft_s", "peak_memory"]) > 0


def test_streamed_text_is_whole_characters(model):
    flags = ["-m", 400, "--temp", 5, "--seed", 1]
    result = reply(model, *flags)
    assert result["text"] == tokenizer_of(model).decode(result["tokens"], skip_special_tokens=False)
    assert any(0x7F < ord(letter) < 0xFFFD for letter in result["text"])
    done = yoke("generate", "--model", model, "-p", "Hello", *flags, "--ranks", 2)
    assert done.stdout == result["text"] + "\n"
    assert "tokens/s" in done.stderr and "Rank 1" in done.stderr


def test_a_seed_repeats_on_any_split(model):
    sampled = ["--temp", 0.9, "--top-p", 0.9, "--top-k", 50, "--min-p", 0.01, "--repetition-penalty", 1.2]
    first = reply(model, *sampled, "--seed", 7)["tokens"]
    assert reply(model, *sampled, "--seed", 7, "--ranks", 3)["tokens"] == first
    assert reply(model, *sampled, "--seed", 8)["tokens"] != first
    assert reply(model, *sampled)["tokens"] != reply(model, *sampled)["tokens"]


def test_each_sampling_flag_takes_effect(model):
    greedy = reply(model, "-m", 60)["tokens"]
    for flags in [["--top-k", 1], ["--top-p", 1e-6], ["--min-p", 1]]:
        assert reply(model, "-m", 60, "--temp", 3, *flags)["tokens"] == greedy
    assert len(set(greedy)) < 60
    for penalty in ["--presence-penalty", "--frequency-penalty", "--repetition-penalty"]:
        assert len(set(reply(model, "-m", 60, penalty, 100, "--repetition-context-size", 99)["tokens"])) == 60


@pytest.mark.parametrize("place", ["config.json", "generation_config.json", "tokenizer_config.json", "flag"])
def test_stop_tokens_come_from_everywhere(tiny_copy, place):
    model = tiny_copy("llama", text=True)
    tokens = reply(model)["tokens"]
    stop = next(token for token in tokens if token != tokens[0])
    text = tokenizer_of(model).id_to_token(stop)
    if place != "flag":
        added = {"eos_token": text} if "tokenizer" in place else {"eos_token_id": [259, stop]}
        (model / place).write_text(json.dumps(json.loads((model / place).read_text()) | added))
    result = reply(model, *(["--extra-eos-token", text] if place == "flag" else []))
    assert (result["tokens"], result["finish_reason"]) == (tokens[: tokens.index(stop)], "stop")


def test_a_reply_ends_with_the_context(model):
    result = reply(model, "-m", -1)
    assert (result["prompt_tokens"] + len(result["tokens"]), result["finish_reason"]) == (512, "length")
    assert reply(model, "-m", 0)["tokens"] == []


def test_the_flags_that_shape_a_prompt(model):
    def plain(text):
        return reply(model, "--ignore-chat-template", "-p", text)["tokens"]

    shaped = reply(model, "--system-prompt", "Be {{ brief }}", "--chat-template-config", '{"hint": "So"}')
    assert shaped["tokens"] == plain("<system>Be {{ brief }}<end><user>Hello<end><assistant>So")
    assert reply(model, "--prefill-response", "Well")["tokens"] == plain("<user>Hello<end><assistant>Well")
    piped = reply(model, "-p", "-", "--ranks", 2, stdin="\ufeffé\r\n")
    assert piped["tokens"] == plain("<user>é\r\n<end><assistant>")


def test_tokenize(model):
    request = json.dumps({"messages": [{"role": "user", "content": "Olá"}]})
    result = yoke_json("tokenize", "--model", model, "--messages", "-", stdin=request)
    assert result["text"] == "<user>Olá<end><assistant>"
    assert result["tokens"] == tokenizer_of(model).encode(result["text"]).ids
    listed = yoke("tokenize", "--model", model, "--prompt", result["text"]).stdout
    assert json.loads(f"[{listed}]") == result["tokens"]


def test_an_image_is_refused_by_name(model):
    request = json.dumps(
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    )
    assert "image" in yoke("tokenize", "--model", model, "--messages", "-", stdin=request, status=1).stderr


@pytest.mark.parametrize("name", ["llama", "mistral_old", "qwen3_5"])
def test_chat_answers_as_if_it_kept_no_cache(tiny_model, name):
    model, long = tiny_model(name, text=True), "A long line. " * 12
    first = reply(model, "-p", long, "-m", 8)["text"]
    history = f"<user>{long}<end><assistant>{first}<end><user>More<end><assistant>"
    second = reply(model, "--ignore-chat-template", "-p", "-", "-m", 8, stdin=history)["text"]
    lines = f"{long}\r\n\nMore\nr\n{long}\nq\nnever\n"
    done = yoke("chat", "--model", model, "-m", 8, "--ranks", 2, stdin=lines)
    assert done.stdout == f"{first}\n{second}\n{first}\n"


def test_chat_keeps_its_cache(real_model):
    lines = "My name is Ada.\nWhat is my name?\n"
    done = yoke("chat", "--model", real_model, "--verbose", "True", "-m", 30, stdin=lines)
    reports = [line for line in done.stderr.splitlines() if line.startswith("Prompt:")]
    turns = [[int(word) for word in line.split() if word.isdigit()] for line in reports]
    (prompt, cached, generated), (_, kept, _) = turns
    assert cached == 0 and kept >= prompt + generated - 1


@pytest.fixture(params=["pipeline", "tensor"])
def endless(tiny_copy, request):
    """A job of three ranks in the middle of a reply, and its processes by rank."""
    model = tiny_copy("llama", text=True)
    tiny.edit_config(model, max_position_embeddings=2**20)
    command = [YOKE, "generate", "--model", model, "-m", "-1", "--temp", "1", "--ranks", "3"]
    command += ["--split", request.param, "--restarts", "0"]
    job = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True)
    job.stdout.read(1)
    family = psutil.Process(job.pid).children(recursive=True)
    ranks = {
        process.environ().get("MLX_RANK"): process for process in family if "generate" in process.cmdline()
    }
    yield job, ranks
    job.kill()
    eventually(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in family))


@pytest.mark.parametrize("rank", "012")
def test_without_restarts_a_dead_rank_ends_the_job_and_is_named(endless, rank):
    job, ranks = endless
    ranks[rank].kill()
    assert f"rank {rank}" in job.communicate(timeout=60)[1].decode()
    assert job.returncode == 1


def test_ctrl_c_ends_every_rank(endless):
    job, _ = endless
    os.killpg(job.pid, signal.SIGINT)
    job.communicate(timeout=60)
    assert job.returncode in (130, -signal.SIGINT)


def test_a_reader_that_leaves_ends_every_rank(endless):
    job, _ = endless
    job.stdout.close()
    assert job.wait(60) != 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_a_failure(model):
    with open("/dev/full", "w") as full:
        for command in [
            ["generate"],
            ["generate", "--json"],
            ["tokenize", "-p", "x"],
            ["benchmark", "-p1", "-g1"],
        ]:
            done = subprocess.run([YOKE, *command, "--model", model], stdout=full, stderr=subprocess.PIPE)
            assert done.returncode == 1 and b"standard output" in done.stderr, command


def test_benchmark_with_a_config_alone(model, tmp_path):
    (tmp_path / "config.json").write_text((model / "config.json").read_text())
    question = ["benchmark", "--model", tmp_path, "--random-weights", "-p", 30, "-g", 4, "-n", 2]
    one = yoke_json(*question)
    many = yoke_json(*question, "-b", 3, "--depth", 64)
    assert many["random_weights"] and np.all([many[key] > 0 for key in ["prompt_tps", "generation_tps"]])
    assert many["ranks"][0]["cache_bytes"] == 3 * 2 * one["ranks"][0]["cache_bytes"]
    assert "random" in yoke(*question).stderr
