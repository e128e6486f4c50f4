"""Tiny models with each vision tower, pictures for them, and what transformers makes of both."""

import base64
import io
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import tiny
from PIL import Image

FIRST_SPECIAL = 260  # after the tokens of tiny.text_model
HIDDEN = tiny.BASE["hidden_size"]
VIT = {"hidden_size": 36, "intermediate_size": 43, "num_hidden_layers": 2, "num_attention_heads": 3}


@dataclass
class Tower:
    case: str
    specials: list  # the first is the placeholder
    written: str  # by the chat template for an image
    config: dict
    image_processor: str
    settings: dict  # of the image processor
    sizes: list  # of two pictures that are not square, and keep their size
    text: dict = field(default_factory=dict)


QWEN_VIT = {"depth": 2, "hidden_size": 36, "intermediate_size": 43, "num_heads": 3, "patch_size": 4}
QWEN_VIT |= {"out_hidden_size": HIDDEN, "num_position_embeddings": 25}
MUSE = {
    "specials": ["<|patch|>", "<|image_start|>", "<|image_end|>"],
    "written": "<|patch|>",
    "image_processor": "MuseGlimmerImageProcessor",
    "settings": {"patch_size": 3, "max_image_tokens": 90},
    "sizes": [(66, 42), (18, 30)],
    "config": {
        "vision_config": VIT
        | {"num_hidden_layers": 5, "patch_size": 3, "pos_emb_height": 6, "pos_emb_width": 6},
        "out_hidden_size": 4 * 36,
        "projector_hidden_size": 29,
        "image_token_id": 260,
    },
    "text": {"qk_scale_factor": 1.0},
}
GEMMA_VIT = VIT | {"num_key_value_heads": 3, "head_dim": 16, "patch_size": 2, "position_embedding_size": 40}
GEMMA_IDS = {"image_token_id": 260, "boi_token_id": 261, "eoi_token_id": 262}
GEMMA = {
    "case": "gemma4",
    "specials": ["<|image|>", "<|image>", "<image|>"],
    "written": "<|image|>",
    "image_processor": "Gemma4ImageProcessorPil",
    "settings": {"patch_size": 2, "max_soft_tokens": 70},
    "sizes": [(60, 42), (42, 60)],
}
TOWERS = {
    "qwen3_5": Tower(
        "qwen3_5",
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
        "<|vision_start|><|image_pad|><|vision_end|>",
        {
            "vision_config": QWEN_VIT,
            "image_token_id": 260,
            "vision_start_token_id": 261,
            "vision_end_token_id": 262,
        },
        "Qwen2VLImageProcessorPil",
        {
            "patch_size": 4,
            "size": {"shortest_edge": 256, "longest_edge": 6400},
            "image_mean": [0.5, 0.4, 0.3],
        },
        [(88, 56), (24, 40)],
    ),
    "muse_spark": Tower("muse_spark", **MUSE),
    "muse_glimmer": Tower("muse_glimmer", **MUSE),
    "pixtral": Tower(
        "mistral3",
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "[IMG]",
        {
            "vision_config": VIT
            | {"model_type": "pixtral", "patch_size": 3, "image_size": 66, "hidden_act": "silu"},
            "image_token_index": 260,
        },
        "PixtralImageProcessorPil",
        {"patch_size": 3, "size": {"longest_edge": 66}},
        [(66, 42), (18, 30)],
    ),
    "gemma4": Tower(
        config={"vision_config": GEMMA_VIT | {"use_clipped_linears": True}, **GEMMA_IDS}, **GEMMA
    ),
    "gemma4_bidirectional": Tower(
        config={"vision_config": GEMMA_VIT | {"standardize": True}, **GEMMA_IDS},
        text={"use_bidirectional_attention": "vision"},
        **GEMMA,
    ),
    "idefics3": Tower(
        "idefics3",
        ["<image>", "<fake_token_around_image>", "<global-img>", "<row_1_col_1>", "<row_2_col_1>"],
        "<image>",
        {"vision_config": VIT | {"patch_size": 4, "image_size": 24}, "image_token_id": 260},
        "Idefics3ImageProcessorPil",
        {"size": {"longest_edge": 72}, "max_image_size": {"longest_edge": 24}},
        [(72, 48), (24, 72)],
    ),
}

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<end>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


def widened(config):
    """With sizes that can be quantised."""
    sizes = {36: 96, 43: 64, 29: 64, 4 * 36: 4 * 96, HIDDEN: tiny.ALIGNED["hidden_size"]}
    return {
        key: widened(value) if isinstance(value, dict) else sizes.get(value, value)
        for key, value in config.items()
    }


def make(name, folder, processor=None, **options):
    """Muse's image processor needs PyTorch."""
    import transformers
    from tokenizers import Tokenizer

    tower = TOWERS[name]
    senses = widened(tower.config) if options.get("aligned") else tower.config
    options = {"vocab_size": 272, "senses": senses} | tower.text | options
    if tower.case == "gemma4":
        options["vocab_size_per_layer_input"] = options["vocab_size"]
    folder = tiny.text_model(folder, tower.case, **options)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(tower.specials)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("IMAGE", tower.written))
    getattr(transformers, tower.image_processor)(**tower.settings | (processor or {})).save_pretrained(folder)
    return folder


def picture(width, height, seed=0):
    """Noise over a gradient, so that both a patch's place and the order of its pixels matter."""
    y, x = np.mgrid[:height, :width]
    gradient = np.stack([x * 160 // width, y * 160 // height, (x + y) * 160 // (width + height)], -1)
    noise = np.random.RandomState(seed).randint(0, 96, gradient.shape)
    return Image.fromarray((gradient + noise).astype(np.uint8))


def pictures(name):
    return [picture(*size, seed) for seed, size in enumerate(TOWERS[name].sizes)]


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else encoded(image)
    return "data:image/png;base64," + base64.b64encode(data).decode()


def saved(images, folder):
    paths = [Path(folder) / f"image{number}.png" for number in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    return paths


def user(*parts):
    """An OpenAI message of texts and images."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return {"role": "user", "content": content}


def prompt(name):
    """Its first image spans the end of a page."""
    written = TOWERS[name].written
    return f"<user>Look at this one, please:{written} and then {written}What differs?<end><assistant>"


def token_ids(folder, text):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def processor(name, folder):
    import transformers as t

    tower = TOWERS[name]
    marks = dict(zip(["image_token", "boi_token", "eoi_token"], tower.specials, strict=False))
    marks |= dict.fromkeys(["audio_token", "boa_token", "eoa_token"], "<|audio|>")
    tokenizer = t.AutoTokenizer.from_pretrained(folder, extra_special_tokens=marks if "gemma" in name else {})
    parts = {
        "tokenizer": tokenizer,
        "image_processor": getattr(t, tower.image_processor).from_pretrained(folder),
    }
    if tower.case == "qwen3_5":
        return t.Qwen3VLProcessor(**parts, video_processor=t.Qwen3VLVideoProcessor())
    if tower.case == "mistral3":
        return t.PixtralProcessor(**parts, patch_size=3, spatial_merge_size=2)
    if tower.case == "gemma4":
        others = {
            "video_processor": t.Gemma4VideoProcessor(),
            "feature_extractor": t.Gemma4AudioFeatureExtractor(),
        }
        return t.Gemma4Processor(**parts, **others)
    if tower.case == "idefics3":
        return t.Idefics3Processor(**parts, image_seq_len=9)
    return t.MuseGlimmerProcessor(**parts, video_processor=t.MuseGlimmerVideoProcessor())


def reference(name, folder):
    """Gives transformers' model, and its processor's inputs for the prompt and the pictures."""
    import torch

    kind = json.loads((folder / "config.json").read_text())["model_type"]
    model = tiny.model_class(kind).from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    return model, processor(name, folder)(
        text=[prompt(name)], images=[pictures(name)], padding=False, return_tensors="pt"
    )
