"""`yoke lora` against PyTorch's gradients and optimisers, and mlx-lm's data sets and adapters."""

import json
import os
import random
import re
import shutil
import signal

import mlx_reference as mlx
import numpy as np
import psutil
import pytest
import tiny
from hosts import eventually, require_namespaces
from running import Running
from safetensors.numpy import load_file, save_file
from support import YOKE, assert_same, distance, logits, yoke, yoke_json

FAMILIES = [
    *("llama", "mistral_old", "ministral3", "qwen2_yarn_old", "qwen3_yarn", "qwen3_moe"),
    *("qwen3_5_text", "qwen3_5_moe", "muse_spark", "muse_spark_dense", "deepseek_v3"),
]
SCALE = 3


def texts_of(seed, lengths):
    chance = random.Random(seed)
    return ["".join(chance.choices("abc defghij", k=length)) for length in lengths]


TEXTS = texts_of(0, [140, 1, 30, 75, 9, 150])


def write_data(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, rows in files.items():
        rows = [{"text": row} if isinstance(row, str) else row for row in rows]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "data", train=TEXTS, valid=texts_of(1, [20, 70]), test=texts_of(2, [33]))


@pytest.fixture
def model(tiny_model):
    return tiny_model("llama", text=True, ends=True)


def command(model, data, folder, *flags):
    usual = ["--scale", SCALE, "--rank", 3, "--threads", 1, "--precise"]
    return ["lora", "--model", model, "--data", data, "--adapter-path", folder, "--train", *usual, *flags]


def factors_in(folder):
    return load_file(folder / "adapters.safetensors")


def flat(factors):
    return np.concatenate([factors[name].ravel() for name in sorted(factors)])


def random_start(model, data, folder, *flags):
    """An adapter in which no factor is zero."""
    yoke(*command(model, data, folder, "--iters", 1, "--batch-size", 1, "--val-batches", 0, *flags))
    start = {name: 0.2 * tiny.random_values(name, data.shape) for name, data in factors_in(folder).items()}
    save_file({name: data.astype(np.float32, order="C") for name, data in start.items()}, folder / "start")
    return load_file(folder / "start"), ["--resume-adapter-file", folder / "start"]


class Reference:
    """transformers' model, with the factors' products added to its weights."""

    def __init__(self, folder, start):
        import torch
        from transformers import PreTrainedTokenizerFast

        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        self.model = tiny.model_class(tiny.read_config(folder)["model_type"]).from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager"
        )
        self.model.requires_grad_(False)
        self.factors = {name: torch.tensor(data, requires_grad=True) for name, data in start.items()}

    def additions(self):
        import torch

        found = {}
        for name, down in self.factors.items():
            if name.endswith("lora_a"):
                up, key = self.factors[name[:-1] + "b"], name[name.index("layers.") : -len(".lora_a")]
                found[key.replace("switch_mlp", "experts")] = SCALE * (
                    up @ down if up.ndim == 3 else (down @ up).T
                )
        for key in [key for key in found if key.endswith(".experts.gate_proj")]:
            halves = [found.pop(key), found.pop(key.replace("gate", "up"))]
            found[key.replace("gate", "gate_up")] = torch.cat(halves, dim=1)
        config = self.model.config.get_text_config()
        for key in [key for key in found if key.endswith("qkvg_proj")]:
            heads = [config.num_attention_heads, config.num_key_value_heads]
            parts = found.pop(key).split([count * config.head_dim for count in heads + heads[::-1]])
            for name, part in zip(["q", "k", "v", "gate"], parts, strict=True):
                paired = part.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
                found[key.replace("qkvg", name)] = paired if name in "qk" else part
        return found

    def loss(self, texts):
        import torch

        weights, additions = {}, self.additions()
        for name, data in self.model.named_parameters():
            key = "layers." + name.partition("layers.")[2].removesuffix(".weight")
            if key in additions and not re.search("visual|vision|audio", name):
                weights[name] = data + additions.pop(key)
        assert not additions
        rows = [torch.tensor([*self.tokenizer.encode(text), self.tokenizer.eos_token_id]) for text in texts]
        outputs = [
            torch.func.functional_call(self.model, weights, (row[None, :-1],)).logits[0] for row in rows
        ]
        return torch.nn.functional.cross_entropy(torch.cat(outputs), torch.cat([row[1:] for row in rows]))


@pytest.mark.parametrize("name", FAMILIES)
def test_every_familys_gradients_are_pytorchs(tiny_model, data, tmp_path, name):
    """One plain step with a large rate shows the gradient."""
    model, rate = tiny_model(name, text=True, ends=True), 1024
    start, resuming = random_start(model, data, tmp_path)
    reference = Reference(model, start)
    loss = reference.loss(TEXTS)
    loss.backward()
    step = [
        "--iters",
        1,
        "--batch-size",
        len(TEXTS),
        "--optimizer",
        "sgd",
        "--learning-rate",
        rate,
        *resuming,
    ]
    step += ["--val-batches", 0]
    assert yoke_json(*command(model, data, tmp_path, *step))["losses"] == pytest.approx(
        [loss.item()], abs=1e-4
    )
    after = factors_in(tmp_path)
    for key, factor in reference.factors.items():
        expected = factor.grad.numpy()
        assert distance((start[key] - after[key]) / rate, expected) < 1e-3 * abs(expected).max(), key
    yoke(*command(model, data, tmp_path, *step, "--grad-checkpoint", "--threads", 2))
    assert_same(flat(factors_in(tmp_path)), flat(after))


@pytest.mark.parametrize("format", ["nvfp4", "affine6"])
def test_fast_gradients_are_near_the_precise_ones_and_equal_on_any_processor(
    tiny_model, data, tmp_path, format
):
    model = tiny_model("llama", text=True, ends=True, aligned=True, num_hidden_layers=2)
    start, resuming = random_start(model, data, tmp_path)
    step = [
        "--iters",
        1,
        "--optimizer",
        "sgd",
        "--learning-rate",
        1,
        "--quantize",
        format,
        "--val-batches",
        0,
    ]
    precise = command(model, data, tmp_path, *step, *resuming)
    fast = [word for word in precise if word != "--precise"]

    def gradient(*words, **options):
        yoke(*words, **options)
        return flat(start) - flat(factors_in(tmp_path))

    found, expected = gradient(*fast), gradient(*precise)
    assert 0 < np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)
    assert_same(gradient(*fast, "--threads", 2, env={"YOKE_ISA": "plain"}), found)


@pytest.mark.parametrize(
    ("optimizer", "schedule", "clip", "together"),
    [("adam", "constant", 0, 1), ("adamw", "cosine", 0.05, 2), ("sgd", "linear", 0, 1)],
)
def test_optimisers_and_schedules_are_pytorchs(model, data, tmp_path, optimizer, schedule, clip, together):
    import torch
    from transformers import get_scheduler

    design = ["--num-layers", 2, "--keys", "q_proj,mlp.down_proj"]
    start, resuming = random_start(model, data, tmp_path, *design)
    assert len(start) == 8
    reference, updates, rate = Reference(model, start), 6, 0.01
    factors = list(reference.factors.values())
    theirs = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[optimizer](
        factors, lr=rate
    )
    scheduler, losses = get_scheduler(schedule, theirs, 0, updates), []
    for iteration in range(updates * together):
        losses.append(reference.loss([TEXTS[(2 * iteration + i) % len(TEXTS)] for i in range(2)]))
        (losses[-1] / together).backward()
        if (iteration + 1) % together == 0:
            torch.nn.utils.clip_grad_norm_(factors, clip or 1e9)
            theirs.step()
            theirs.zero_grad()
            scheduler.step()
    flags = [
        "--optimizer",
        optimizer,
        "--lr-schedule",
        schedule,
        "--max-grad-norm",
        clip,
        "--learning-rate",
        rate,
    ]
    flags += [
        "--iters",
        updates * together,
        "--grad-accumulation-steps",
        together,
        "--batch-size",
        2,
        "--no-shuffle",
    ]
    result = yoke_json(*command(model, data, tmp_path, *design, *resuming, *flags))
    assert result["losses"] == pytest.approx([loss.item() for loss in losses], abs=1e-3)
    expected = flat({name: factor.detach().numpy() for name, factor in reference.factors.items()})
    assert np.linalg.norm(flat(factors_in(tmp_path)) - expected) < 1e-2 * np.linalg.norm(
        flat(start) - expected
    )


def test_a_first_step_of_adam_is_as_long_as_in_mlx_when_asked(model, data, tmp_path):
    import mlx.core as mx
    from mlx.optimizers import Adam

    theirs = -Adam(0.01).apply_gradients({"x": mx.ones(1)}, {"x": mx.zeros(1)})["x"].item()
    for flags, expected in [([], 0.01), (["--no-bias-correction"], theirs), (["--warmup", 4], 0.0025)]:
        yoke(*command(model, data, tmp_path, "--iters", 1, "--learning-rate", 0.01, *flags))
        longest = max(abs(data).max() for name, data in factors_in(tmp_path).items() if name.endswith("b"))
        assert longest == pytest.approx(expected, rel=1e-3)


LEARNING = ["--iters", 8, "--batch-size", 5, "--learning-rate", 0.003, "--max-grad-norm", 0.5, "--test"]


@pytest.mark.parametrize(("name", "layers"), [("llama", 3), ("qwen3_5_moe_text", -1)])
def test_ranks_match_one_rank(tiny_model, data, tmp_path, name, layers):
    model, flags = tiny_model(name, text=True, ends=True), [*LEARNING, "--num-layers", layers]
    alone = yoke_json(*command(model, data, tmp_path / "alone", *flags))
    assert alone["validation_losses"][1]["loss"] < alone["validation_losses"][0]["loss"] - 0.1
    for split, ranks in [("data", 2), ("data", 6), ("pipeline", 2), ("pipeline", 4)]:
        result = yoke_json(*command(model, data, tmp_path, *flags, "--ranks", ranks, "--split", split))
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
    assert yoke_json(*words, "--memory-limit", limit, "--ranks", 2)["split"] == "pipeline"
    assert yoke_json(*words, "--ranks", 2)["split"] == "data"
    said = yoke(*words, "--memory-limit", "1MB", "--ranks", 2, status=1).stderr
    assert said.count("training does not fit") == 1 and "lost" not in said


def test_only_the_first_machine_needs_the_files(model, data, tmp_path):
    require_namespaces(["unshare"])
    first = tmp_path / "first"
    words = command(
        shutil.copytree(model, first / "model"),
        shutil.copytree(data, first / "data"),
        first,
        *LEARNING,
        "--pipeline",
    )
    hiding = '[ "$MLX_RANK" = 0 ] || mount -t tmpfs none "$0" && exec "$@"'
    launch = ["launch", "-p", 0, "-n", 2, "--", "unshare", "--mount", "sh", "-c", hiding, first, YOKE]
    apart = yoke_json(*launch, *words, env={"YOKE_CACHE": str(tmp_path / "cache")})
    assert apart["losses"] == yoke_json(*words, "--ranks", 2)["losses"]


@pytest.mark.parametrize(
    ("ranks", "victim"), [([], 0), (["--ranks", 2], 1), (["--ranks", 3, "--pipeline"], 1)]
)
def test_a_killed_run_resumes_to_the_same_bits(model, data, tmp_path, ranks, victim):
    flags = [
        "--iters",
        60,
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


@pytest.mark.parametrize(
    "name", ["llama_llama3", "qwen3_moe", "mistral3", "qwen3_5_moe", "muse_spark", "deepseek_v3"]
)
def test_mlx_lm_loads_what_was_trained_over_nvfp4(tiny_model, data, tmp_path, name):
    from mlx_lm.tuner.utils import load_adapters

    source = mlx.published(tiny_model, name, text=True, ends=True)
    yoke(
        "lora",
        "--model",
        source,
        "--data",
        data,
        "--adapter-path",
        tmp_path,
        "--train",
        "--quantize",
        "nvfp4",
        "--iters",
        2,
        "--learning-rate",
        0.003,
        "--num-layers",
        2,
    )
    model, config = mlx.load(source)
    load_adapters(model, tmp_path)
    ours = logits(source, mlx.TOKENS, "--precise", "--adapter-path", tmp_path)
    assert distance(ours, mlx.adapted_logits(model, config, tmp_path / "fused")) < 1e-3
    assert distance(ours, logits(source, mlx.TOKENS, "--precise")) > 0.1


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
        "is no number; lower --learning-rate"
        in yoke(*command(model, data, tmp_path, *flags), status=1).stderr
    )
    assert np.isfinite(flat(factors_in(tmp_path))).all()


FULL = ["--fine-tune-type", "full", "--val-batches", 0]


@pytest.mark.parametrize("name", ["qwen2_yarn_old", "qwen3_moe", "qwen3_5_moe", "muse_spark", "deepseek_v3"])
def test_a_full_fine_tune_follows_pytorch(tiny_model, data, tmp_path, name):
    """Two steps, the second of which must see the first's gains. PyTorch trains the tensors that changed."""
    import torch

    model, rate = tiny_model(name, text=True, ends=True), 0.1
    flags = [*FULL, "--iters", 2, "--batch-size", len(TEXTS), "--optimizer", "sgd", "--learning-rate", rate]
    yoke(*command(model, data, tmp_path, *flags, "--num-layers", 2, "--ranks", 2, "--pipeline"))
    reference = Reference(model, {})
    count = reference.model.config.get_text_config().num_hidden_layers
    frozen = "visual|vision|audio|kv_b_proj|conv1d|residual_gate|correction_bias"
    trained = [
        data.requires_grad_()
        for key, data in reference.model.named_parameters()
        if re.search(rf"layers\.({count - 2}|{count - 1})\.", key) and not re.search(frozen, key)
    ]
    optimizer = torch.optim.SGD(trained, rate)
    for _ in range(2):
        optimizer.zero_grad()
        reference.loss(TEXTS).backward()
        optimizer.step()
    expected = reference.model(input_ids=torch.tensor([mlx.TOKENS])).logits[0].detach().numpy()
    assert distance(logits(model, mlx.TOKENS, "--precise"), expected) > 0.05
    for split in [[], ["--ranks", 2, "--split", "tensor"]]:
        assert (
            distance(logits(model, mlx.TOKENS, "--precise", "--adapter-path", tmp_path, *split), expected)
            < 1e-3
        )
    yoke("fuse", "--model", model, "--adapter-path", tmp_path, "--save-path", tmp_path / "fused")
    assert distance(logits(tmp_path / "fused", mlx.TOKENS, "--precise"), expected) < 1e-3


@pytest.mark.parametrize("name", ["qwen3_5_moe", "muse_spark", "deepseek_v3"])
def test_mlx_lm_loads_a_full_fine_tune(tiny_model, data, tmp_path, name):
    from mlx_lm.tuner.utils import load_adapters

    source = mlx.published(tiny_model, name, text=True, ends=True)
    words = command(source, data, tmp_path, *FULL, "--iters", 2, "--learning-rate", 0.003, "--num-layers", 2)
    assert "a full fine-tune needs floats" in yoke(*words, "--quantize", "nvfp4", status=1).stderr
    yoke(*words)
    model, config = mlx.load(source)
    load_adapters(model, tmp_path)
    ours = logits(source, mlx.TOKENS, "--precise", "--adapter-path", tmp_path)
    assert distance(ours, mlx.adapted_logits(model, config, tmp_path / "fused")) < 1e-3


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
