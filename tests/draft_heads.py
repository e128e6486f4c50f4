"""Tiny DFlash, DFlash2 and EAGLE drafts for a tiny model, and what their references propose.

A reference takes the tokens so far and yoke's draft tokens, and gives scores for each of those."""

import json

import numpy as np
import tiny
from checkpoints import random_values

BLOCK, MASK_TOKEN = 6, 7
SIZES = {"intermediate_size": 50, "num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2}
SIZES |= {"head_dim": 12, "rms_norm_eps": 1e-5}
SELECTOR = {"conv_kernel_size": 3, "conv_group_size": 2, "selector_rank": 10, "selector_top_k": 5}


def loud_values(name, shape):
    """Sharp and loud attention makes a proposal depend on its position and its context."""
    return random_values(name, shape) * (3 if name.endswith(("q_norm.weight", "o_proj.weight")) else 1)


def text_config(target):
    config = tiny.read_config(target)
    return config.get("text_config", config)


def taps_of(target):
    return [0, text_config(target)["num_hidden_layers"] - 2]


def write(folder, config, weights, names=("config.json", "model.safetensors")):
    from safetensors.numpy import save_file

    folder.mkdir(parents=True, exist_ok=True)
    (folder / names[0]).write_text(json.dumps(config))
    save_file({name: np.asarray(array, np.float32) for name, array in weights.items()}, folder / names[1])
    return folder


def vlm_draft(config):
    from mlx_vlm.speculative.drafters import dflash2, qwen3_dflash

    kind = dflash2 if "selector_rank" in config["dflash_config"] else qwen3_dflash
    return kind.Model(kind.ModelConfig.from_dict(config))


def make_dflash(folder, target, second=False, **changes):
    """With the tensors of mlx-vlm's module, under the names that the published files have."""
    from mlx.utils import tree_flatten

    text = text_config(target)
    own = {"block_size": BLOCK, "mask_token_id": MASK_TOKEN, "target_layer_ids": taps_of(target)}
    config = SIZES | {key: text[key] for key in ("hidden_size", "vocab_size")} | {"model_type": "qwen3"}
    config |= {"num_target_layers": text["num_hidden_layers"], "rope_theta": 1000.0}
    config |= {
        "dflash_config": own | (SELECTOR | {"final_logit_softcapping": 3.0} if second else {})
    } | changes
    weights = {
        name.replace("_codebook.weight", "_codebook"): loud_values(name, array.shape)
        for name, array in tree_flatten(vlm_draft(config).parameters())
    }
    return write(folder, config, weights)


def make_assistant(folder, target):
    import torch
    import transformers

    config = transformers.MuseGlimmerAssistantConfig(
        **SIZES,
        hidden_size=text_config(target)["hidden_size"],
        sliding_window=9,
        block_size=BLOCK,
        mask_token_id=MASK_TOKEN,
        target_layer_ids=taps_of(target),
    )
    model = transformers.MuseGlimmerAssistantModel(config)
    for name, parameter in model.named_parameters():
        parameter.data = torch.tensor(loud_values(name, parameter.shape), dtype=torch.float32)
    model.save_pretrained(folder)
    return folder


EAGLE_NAMES = {
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"attention.w{letter}": f"self_attn.{letter}_proj" for letter in "qkvo"},
    **{f"feed_forward.w{i + 1}": f"mlp.{name}_proj" for i, name in enumerate(["gate", "down", "up"])},
}
YARN = {"original_max_position_embeddings": 16, "factor": 4, "apply_scale": False, "beta": 4, "alpha": 1}


def make_eagle(folder, target):
    """In Mistral's own format, as vLLM reads it."""
    text = text_config(target)
    hidden, width = text["hidden_size"], SIZES["intermediate_size"]
    config = {
        "dim": hidden,
        "n_layers": 2,
        "head_dim": 12,
        "hidden_dim": width,
        "n_heads": 6,
        "n_kv_heads": 2,
    }
    config |= {"rope_theta": 1000.0, "norm_eps": 1e-5, "vocab_size": text["vocab_size"], "yarn": YARN}
    layer = [(hidden,), (hidden,), (72, hidden), (24, hidden), (24, hidden), (hidden, 72)]
    layer += [(width, hidden), (hidden, width), (width, hidden)]
    shapes = {"eagle_linear": (hidden, 2 * hidden), "norm": (hidden,)}
    shapes |= {
        f"layers.{i}.{name}": shape for i in range(2) for name, shape in zip(EAGLE_NAMES, layer, strict=True)
    }
    weights = {f"{name}.weight": loud_values(f"{name}.weight", shape) for name, shape in shapes.items()}
    return write(folder, config, weights, ("params.json", "consolidated.safetensors"))


def make(kind, folder, target, **changes):
    if kind in ("dflash", "dflash2"):
        return make_dflash(folder, target, kind == "dflash2", **changes)
    return {"assistant": make_assistant, "eagle": make_eagle}[kind](folder, target)


def configs_of_later_kernels(tiny_model, folder):
    """Folders for tool_kernels, whose models and draft head need all that the large shapes do not."""
    models = [tiny_model(name) for name in ("deepseek_v4", "glm5_next", "qwen4_exp", "minimax_m3")]
    draft = make_dflash(folder / "drafted", models[-1], second=True)
    (draft / "config.json").rename(draft / "draft.json")
    (draft / "config.json").write_bytes((models.pop() / "config.json").read_bytes())
    return [*models, draft]


class Target:
    """The model, in transformers."""

    def __init__(self, folder):
        import torch

        torch.set_grad_enabled(False)
        kind = tiny.read_config(folder)["model_type"]
        self.model = tiny.model_class(kind).from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager"
        )
        self.embedding, self.head = (
            self.model.get_input_embeddings().weight,
            self.model.get_output_embeddings().weight,
        )
        self.taps = taps_of(folder)

    def run(self, tokens):
        import torch

        output = self.model.get_decoder()(input_ids=torch.tensor([tokens]), output_hidden_states=True)
        return torch.cat([output.hidden_states[i + 1] for i in self.taps], dim=-1), output.last_hidden_state


def assistant_reference(folder, target):
    import transformers

    model = transformers.MuseGlimmerAssistantModel.from_pretrained(folder, attn_implementation="eager")

    def scores(tokens, _):
        context = target.run(tokens[:-1])[0]
        cache = transformers.cache_utils.DFlashCache(config=model.config)
        cache.set_previous_accepted_tokens(context.shape[1])
        block = target.embedding[[tokens[-1]] + [MASK_TOKEN] * (BLOCK - 1)][None]
        states = model(
            noise_embeds=block, context_hidden_states=context, past_key_values=cache
        ).last_hidden_state
        return (states[0, 1:] @ target.head.T).numpy()

    return scores


def dflash_reference(folder, target):
    """mlx-vlm gives only its tokens, so those score 1 and all others 0."""
    import mlx.core as mx

    model = vlm_draft(tiny.read_config(folder))
    model.load_weights(list(model.sanitize(mx.load(str(folder / "model.safetensors"))).items()))
    embedding, head = mx.array(target.embedding.numpy()), mx.array(target.head.numpy())
    model.embed_tokens, model.lm_head = (lambda ids: embedding[ids]), (lambda states: states @ head.T)

    def scores(tokens, _):
        context = mx.array(target.run(tokens[:-1])[0].numpy())
        block = model.draft_block(
            tokens[-1], context, model.make_cache(), BLOCK, lambda x: mx.argmax(x, axis=-1)
        )
        return np.eye(len(head))[block[0].tolist()]

    return scores


def eagle_reference(folder, target):
    """vLLM's wiring around transformers' Mistral, whose RoPE turns the halves of a head."""
    import torch
    import transformers
    from safetensors.torch import load_file

    weights = load_file(folder / "consolidated.safetensors")
    mixing, hidden = weights.pop("eagle_linear.weight"), target.head.shape[1]
    rope = {
        "rope_type": "yarn",
        "rope_theta": 1000.0,
        "attention_factor": 1.0,
        "beta_fast": 4.0,
        "beta_slow": 1.0,
    }
    rope |= {"factor": 4.0, "original_max_position_embeddings": 16}
    config = transformers.MistralConfig(**SIZES, hidden_size=hidden, vocab_size=8, rope_parameters=rope)
    model = transformers.MistralModel(config)
    for name, weight in weights.items():
        if name.endswith(("wq.weight", "wk.weight")):
            weight = weight.view(-1, 6, 2, hidden).transpose(1, 2).reshape(-1, hidden)
        for own, usual in EAGLE_NAMES.items():
            name = name.replace(f".{own}.", f".{usual}.")
        model.get_parameter(name).copy_(weight)

    def scores(tokens, drafts):
        states = target.run(tokens[:-1])[1]
        for count in range(len(drafts)):
            following = target.embedding[tokens[1:] + drafts[:count]][None]
            last = model(inputs_embeds=torch.cat([following, states], dim=-1) @ mixing.T).last_hidden_state[
                :, -1:
            ]
            states = torch.cat([states, last], dim=1)
            yield (last[0, 0] @ target.head.T).numpy()

    return scores


def reference(kind, folder, target):
    return {"assistant": assistant_reference, "eagle": eagle_reference}.get(kind, dflash_reference)(
        folder, Target(target)
    )
