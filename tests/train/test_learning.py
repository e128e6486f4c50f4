"""What `yoke lora` learns, against PyTorch's gradients and optimisers, and as mlx-lm loads it."""

import re

import mlx_reference as mlx
import numpy as np
import pytest
import tiny
from support import assert_same, distance, logits, yoke, yoke_json
from train.tuning import SCALE, TEXTS, anew, command, factors_in, flat, random_start

pytestmark = pytest.mark.full

FAMILIES = [
    *("llama", "mistral_old", "ministral3", "qwen2_yarn_old", "qwen3_yarn", "qwen3_moe"),
    *("qwen3_5_text", "qwen3_5_moe", "muse_spark", "muse_spark_dense", "deepseek_v3"),
    *("gpt_oss", "gemma3", "gemma4", "gemma4_moe", "minimax_m2", "qwen3_next", "glm4_moe", "mixtral", "phi3"),
    "muse_glimmer",
]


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
                found[
                    re.sub(
                        r"switch_mlp|experts\.switch_glu", "experts", key.replace("block_sparse_moe", "mlp")
                    )
                ] = SCALE * (up @ down if up.ndim == 3 else (down @ up).T)
        for key in [key for key in found if key.endswith(".experts.gate_proj")]:
            halves = [found.pop(key), found.pop(key.replace("gate", "up"))]
            found[key.replace("gate", "gate_up")] = torch.cat(halves, dim=1)
        config = self.model.config.get_text_config()
        for key in [key for key in found if ".experts." in key and config.model_type == "gpt_oss"]:
            rows = (
                found[key].unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
                if "gate_up" in key
                else found[key]
            )
            found[key] = rows.transpose(1, 2)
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
    yoke(*anew(command(model, data, tmp_path, *step, "--grad-checkpoint", "--threads", 2)))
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
        yoke(*anew(words), **options)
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
        yoke(*anew(command(model, data, tmp_path, "--iters", 1, "--learning-rate", 0.01, *flags)))
        longest = max(abs(data).max() for name, data in factors_in(tmp_path).items() if name.endswith("b"))
        assert longest == pytest.approx(expected, rel=1e-3)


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


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("gemma4", ["--ranks", 2, "--pipeline"], "cannot be trained on a pipeline"),
        ("glm_moe_dsa", [], "sparse attention cannot be trained"),
        ("deepseek_v4", [], "cannot be trained: sinkhorn"),
    ],
)
def test_what_has_no_gradient_is_refused(tiny_model, data, tmp_path, name, flags, cause):
    model = tiny_model(name, text=True, ends=True)
    assert cause in yoke(*command(model, data, tmp_path, "--iters", 1, *flags), status=1).stderr
