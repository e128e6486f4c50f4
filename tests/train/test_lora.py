"""`yoke lora` on several ranks, after a kill, and with the files that people give it."""

import json
import os
import re
import shutil
import signal

import numpy as np
import psutil
import pytest
import tiny
from hosts import eventually, launch_hiding
from running import Running
from support import YOKE, assert_same, distance, logits, yoke, yoke_json
from train.tuning import anew, command, factors_in, flat, random_start, texts_of, write_data

LEARNING = ["--iters", 8, "--batch-size", 5, "--learning-rate", 0.003, "--max-grad-norm", 0.5, "--test"]


@pytest.mark.parametrize(("name", "layers"), [("llama", 3), ("qwen3_5_moe_text", -1)])
def test_ranks_match_one_rank(tiny_model, data, tmp_path, name, layers):
    model, flags = tiny_model(name, text=True, ends=True), [*LEARNING, "--num-layers", layers]
    alone = yoke_json(*command(model, data, tmp_path / "alone", *flags))
    assert alone["validation_losses"][1]["loss"] < alone["validation_losses"][0]["loss"] - 0.1
    for split, ranks in [("data", 2), ("data", 6), ("pipeline", 2), ("pipeline", 4)]:
        result = yoke_json(*anew(command(model, data, tmp_path, *flags, "--ranks", ranks, "--split", split)))
        assert result["split"] == split and len(result["ranks"]) == ranks
        assert [*result["losses"], result["test_loss"]] == pytest.approx(
            [*alone["losses"], alone["test_loss"]], abs=1e-4
        )
        assert distance(flat(factors_in(tmp_path)), flat(factors_in(tmp_path / "alone"))) < 1e-3
    tested = yoke_json(
        "lora",
        "--model",
        model,
        "--data",
        data,
        "--adapter-path",
        tmp_path,
        "--test",
        "--precise",
        "--ranks",
        2,
        "--pipeline",
    )
    assert tested["test_loss"] == pytest.approx(result["test_loss"], abs=1e-6)
    assert (
        yoke_json("lora", "--model", model, "--data", data, "--adapter-path", "", "--test")["test_loss"]
        > tested["test_loss"]
    )


def test_what_one_rank_cannot_hold_becomes_a_pipeline(model, tmp_path):
    data = write_data(tmp_path / "data", train=texts_of(3, [500] * 3))
    words = command(model, data, tmp_path, "--iters", 1, "--batch-size", 1)
    refusal = yoke(*words, "--memory-limit", "1MB", "--split", "data", status=1).stderr
    limit = int(float(re.search(r"needs ([\d.]+) GB", refusal)[1]) * 1e9) - 1_000_000
    assert "training does not fit" in yoke(*words, "--memory-limit", limit, status=1).stderr
    assert yoke_json(*words, "--memory-limit", limit, "--grad-checkpoint")["split"] == "data"
    assert yoke_json(*anew(words), "--memory-limit", limit, "--ranks", 2)["split"] == "pipeline"
    assert yoke_json(*anew(words), "--ranks", 2)["split"] == "data"
    said = yoke(*anew(words), "--memory-limit", "1MB", "--ranks", 2, status=1).stderr
    assert said.count("training does not fit") == 1 and "lost" not in said


def test_only_the_first_machine_needs_the_files(model, data, tmp_path):
    first = tmp_path / "first"
    words = command(
        shutil.copytree(model, first / "model"),
        shutil.copytree(data, first / "data"),
        first,
        *LEARNING,
        "--pipeline",
    )
    apart = yoke_json(*launch_hiding(first, 2), *words, env={"YOKE_CACHE": str(tmp_path / "cache")})
    assert apart["losses"] == yoke_json(*anew(words), "--ranks", 2)["losses"]


@pytest.mark.parametrize(
    ("ranks", "victim"), [([], 0), (["--ranks", 2], 1), (["--ranks", 3, "--pipeline"], 1)]
)
@pytest.mark.full
def test_a_killed_run_resumes_to_the_same_bits(model, data, tmp_path, ranks, victim):
    flags = [
        "--iters",
        90,
        "--batch-size",
        2,
        "--save-every",
        5,
        "--grad-accumulation-steps",
        2,
        "--learning-rate",
        0.003,
    ]
    flags += ["--lr-schedule", "cosine", *ranks]
    folder = tmp_path / "killed"
    job = Running([YOKE, *command(model, data, folder, *flags)], tmp_path)
    eventually((folder / "checkpoint.safetensors").exists)
    family = [psutil.Process(job.process.pid), *psutil.Process(job.process.pid).children(recursive=True)]
    os.kill(
        next(one.pid for one in family if not ranks or one.environ().get("MLX_RANK") == str(victim)),
        signal.SIGKILL,
    )
    assert job.process.wait(60) != 0 and (not ranks or "rank 1" in job.stderr)
    Running.assert_gone({one.pid for one in family})
    assert (
        "unfinished run with another --seed"
        in yoke(*command(model, data, folder, *flags, "--seed", 1), status=1).stderr
    )
    assert "resumed from" in yoke(*command(model, data, folder, *flags)).stderr
    yoke(*command(model, data, tmp_path / "whole", *flags))
    assert_same(flat(factors_in(folder)), flat(factors_in(tmp_path / "whole")))
    assert (
        not (folder / "checkpoint.safetensors").exists()
        and (folder / "0000010_adapters.safetensors").exists()
    )


CHAT = [{"role": "user", "content": "Is it far?"}, {"role": "assistant", "content": "No."}]


@pytest.mark.parametrize(
    ("rows", "masked"),
    [
        ([{"text": "Some words"}, {"text": "and an end<end>"}], False),
        ([{"messages": CHAT}, {"messages": CHAT * 2}], False),
        ([{"messages": CHAT}, {"messages": CHAT * 2}], True),
        ([{"prompt": "Où?", "completion": "Là."}], True),
    ],
)
def test_rows_become_the_targets_that_mlx_lm_makes(model, tmp_path, rows, masked):
    from types import SimpleNamespace

    from mlx_lm.tuner.datasets import create_dataset
    from transformers import PreTrainedTokenizerFast

    theirs, losses = (
        create_dataset(
            rows, PreTrainedTokenizerFast.from_pretrained(model), SimpleNamespace(mask_prompt=masked)
        ),
        [],
    )
    for tokens, offset in map(theirs.process, rows):
        scores = logits(model, tokens, "--precise")
        scores -= np.log(np.exp(scores).sum(axis=1, keepdims=True))
        losses += [-scores[i - 1, tokens[i]] for i in range(max(offset, 1), len(tokens))]
    words = [
        "lora",
        "--model",
        model,
        "--data",
        write_data(tmp_path, test=rows),
        "--adapter-path",
        "",
        "--test",
        "--precise",
    ]
    words += ["--mask-prompt"] * masked
    clean = yoke_json(*words)["test_loss"]
    assert clean == pytest.approx(np.mean(losses), abs=1e-4)
    untidy = "\r\n" + "\r\n \r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    for encoding in ["utf-8-sig", "utf-16"]:
        (tmp_path / "test.jsonl").write_bytes(untidy.encode(encoding))
        assert yoke_json(*words)["test_loss"] == clean


def test_rows_that_are_cut_off_are_counted(model, tmp_path):
    rows = [{"prompt": "a" * size, "completion": "b" * size} for size in (1, 30, 35, 90)]
    words = command(model, write_data(tmp_path, train=rows), tmp_path, "--iters", 1, "--mask-prompt")
    said = yoke(*words, "--max-seq-length", 60).stderr
    assert "3 rows were cut off" in said and "1 rows were left out" in said and "train.jsonl: 3 rows" in said
    assert "has a token to predict among its first 2" in yoke(*words, "--max-seq-length", 2, status=1).stderr


@pytest.mark.parametrize(
    ("line", "flags", "status", "words"),
    [
        ('{"text": ', [], 1, "valid.jsonl, line 3: "),
        ('{"words": "a"}', ["--ranks", 2], 1, 'valid.jsonl, line 3: a row needs "text"'),
        ('{"messages": 5}', [], 1, "valid.jsonl, line 3: "),
        ("", ["--mask-prompt"], 1, "train.jsonl, line 1: --mask-prompt needs"),
        ("", ["--keys", "q_proj,proj"], 1, "has the key 'proj'"),
        ("", ["--resume-adapter-file", "nowhere"], 1, "cannot open nowhere"),
        ("", ["--ranks", 8, "--pipeline"], 1, "a pipeline of 8 ranks needs as many layers"),
        ("", ["--fine-tune-type", "dora"], 2, "dora is not supported"),
    ],
)
def test_bad_input_is_named_before_training(model, data, tmp_path, line, flags, status, words):
    with (data / "valid.jsonl").open("a") as file:
        file.write(line)
    said = yoke(*command(model, data, tmp_path / "adapter", *flags), status=status).stderr
    assert words in said and "Iter" not in said and not list((tmp_path / "adapter").glob("*"))


def test_a_start_of_another_shape_is_refused(model, data, tmp_path):
    _, resuming = random_start(model, data, tmp_path, "--num-layers", 2)
    for flags, words in [
        ([3], "is missing"),
        ([1], "has no place"),
        ([2, "--rank", 4], "not floats of shape"),
    ]:
        said = yoke(*command(model, data, tmp_path, *resuming, "--num-layers", *flags), status=1).stderr
        assert "does not fit --fine-tune-type, --num-layers, --rank and --keys" in said and words in said


def test_a_run_that_diverges_stops_and_keeps_the_last_adapter(model, data, tmp_path):
    flags = ["--optimizer", "sgd", "--learning-rate", 1e6, "--scale", 1e9, "--save-every", 1]
    assert (
        "is NaN or Inf; lower --learning-rate"
        in yoke(*command(model, data, tmp_path, *flags), status=1).stderr
    )
    assert np.isfinite(flat(factors_in(tmp_path))).all()


CONFIG = """
# As mlx-lm's examples have it
model: "{model}"
train: true
test: False
resume_adapter_file: null
iters: 1000
steps_per_report: 1
lr_schedule:
  name: cosine_decay
  warmup: 2
  warmup_init: 1e-3
  arguments: [5e-3, 2, 2e-3]
learning_rate: 1e-5
optimizer: adamw
optimizer_config:
  adamw: {{weight_decay: 0.5, bias_correction: true}}
lora_parameters:
  keys: ["self_attn.q_proj", "self_attn.v_proj"]
  rank: 2
  scale: 7.0
  dropout: 0.0
"""


def test_mlx_lms_config_file(model, data, tmp_path):
    path, text = tmp_path / "config.yaml", CONFIG.format(model=model)
    words = ["lora", "-c", path, "--data", data, "--adapter-path", tmp_path, "--iters", 6]
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    rates = re.findall(r"learning rate ([\d.e-]+)", yoke(*words, "--ranks", 2).stderr)
    assert list(map(float, rates)) == [3e-3, 5e-3, 5e-3, 3.5e-3, 2e-3, 2e-3]
    assert json.loads((tmp_path / "adapter_config.json").read_text())["lora_parameters"] == {
        "rank": 2,
        "scale": 7,
        "dropout": 0,
        "keys": ["self_attn.q_proj", "self_attn.v_proj"],
    }
    for old, new, status, said in [
        ("dropout: 0.0", "dropout: 0.1", 1, "config.yaml: dropout is not supported"),
        ("weight_decay", "betas", 1, "betas is not supported"),
        ("cosine_decay", "step_decay", 1, "needs the name cosine_decay"),
        ("rank: 2", "rank: 2: 3", 1, "config.yaml, line 20: "),
        ("iters", "epochs", 2, "lora -c FILE: unknown flag --epochs"),
    ]:
        path.write_text(text.replace(old, new))
        assert said in yoke(*words, status=status).stderr


QUICK = ["--iters", 2, "--batch-size", 1, "--val-batches", 0]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def start_training(words, folder):
    job = Running([YOKE, *words, "--steps-per-report", 1], folder)
    eventually(lambda: "Iter 4:" in job.stderr or job.process.poll(), 60)
    return job


def test_a_finished_adapter_is_not_replaced(model, data, tmp_path):
    yoke(*command(model, data, tmp_path / "out", *QUICK))
    before = contents(tmp_path / "out")
    done = yoke(*command(model, data, tmp_path / "out", *QUICK, "--seed", 5), status=1)
    assert "holds an adapter already" in done.stderr and contents(tmp_path / "out") == before


@pytest.mark.full
def test_nor_is_one_of_peft(model, data, tmp_path):
    import peft

    network = tiny.model_class("llama").from_pretrained(model)
    peft.get_peft_model(network, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "out")
    before = contents(tmp_path / "out")
    done = yoke(*command(model, data, tmp_path / "out", *QUICK), status=1)
    assert "holds an adapter already" in done.stderr and contents(tmp_path / "out") == before


def test_two_runs_cannot_share_a_folder(model, data, tmp_path):
    job = start_training(
        command(model, data, tmp_path / "out", *QUICK, "--iters", 10**6, "--save-every", 10**6), tmp_path
    )
    try:
        assert (
            "another run is training"
            in yoke(*command(model, data, tmp_path / "out", *QUICK), status=1).stderr
        )
    finally:
        job.process.kill()
        job.process.wait()


def test_a_failed_save_leaves_no_weights_without_their_config(model, data, tmp_path):
    job = start_training(
        command(model, data, tmp_path / "out", *QUICK, "--iters", 10**6, "--save-every", 200), tmp_path
    )
    (tmp_path / "out" / "adapter_config.json").mkdir()
    job.finish(1)
    assert not (tmp_path / "out" / "adapters.safetensors").exists()


@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGINT, 1), (signal.SIGINT, 2), (signal.SIGTERM, 2)])
@pytest.mark.full
def test_an_interrupted_run_saves_and_resumes_to_the_same_bits(model, data, tmp_path, number, ranks):
    _, start = random_start(model, data, tmp_path / "start")
    flags = [
        "--iters",
        150,
        "--batch-size",
        2,
        "--save-every",
        1000,
        "--grad-accumulation-steps",
        2,
        "--ranks",
        ranks,
    ]
    words = command(model, data, tmp_path / "out", *flags, *start)
    job = start_training(words, tmp_path)
    os.killpg(job.process.pid, number) if number == signal.SIGINT else job.process.send_signal(number)
    assert job.process.wait(60) != 0 and (tmp_path / "out" / "adapters.safetensors").exists(), job.stderr

    assert "another --precise" in yoke(*(word for word in words if word != "--precise"), status=1).stderr
    other = ["--resume-adapter-file", tmp_path / "start" / "first" / "adapters.safetensors"]
    assert "another --resume-adapter-file" in yoke(*words, *other, status=1).stderr
    assert "resumed from" in yoke(*words).stderr
    yoke(*command(model, data, tmp_path / "whole", *flags, *start))
    assert_same(flat(factors_in(tmp_path / "out")), flat(factors_in(tmp_path / "whole")))
