"""Each vision tower, tiny and random, with its processor and its language model, against transformers."""

import functools
import re
import shutil

import pytest
import vision
from support import UNEVEN_TENSOR_SPLIT, distance, logits, yoke

pytestmark = pytest.mark.full
every_tower = pytest.mark.parametrize("name", vision.TOWERS)
TOLERANCE = 1e-3


@pytest.fixture(scope="module")
def expected(vision_model):
    import torch

    @functools.cache
    def computed(name, **options):
        model, inputs = vision.reference(name, vision_model(name, **options))
        with torch.no_grad():
            return model(**inputs).logits[0].numpy()

    return computed


@pytest.fixture
def computed(vision_model, tmp_path):
    def run(name, *flags, folder=None):
        tokens = vision.token_ids(vision_model(name), vision.prompt(name))
        images = vision.saved(vision.pictures(name), tmp_path)
        return logits(folder or vision_model(name), tokens, "--image", *images, *flags)

    return run


@every_tower
@pytest.mark.parametrize(
    "flags",
    [[], ["--ranks", 3], UNEVEN_TENSOR_SPLIT, ["--prefill-step-size", 7]],
    ids=["one", "pipeline", "tensor", "chunks"],
)
def test_logits_are_those_of_transformers(name, flags, computed, expected):
    assert distance(computed(name, "--precise", *flags), expected(name)) < TOLERANCE


@every_tower
def test_the_gpu_kernels_give_them_too(name, computed, expected, native_gpu):
    flags = ["--precise", "--device", native_gpu, "--ranks", 2, "--prefill-step-size", 50]
    assert distance(computed(name, *flags), expected(name)) < TOLERANCE


def test_the_processors_own_config_is_read(computed, expected, vision_model, tmp_path):
    """transformers 5 saves a whole processor in one file."""
    folder = shutil.copytree(vision_model("qwen3_5"), tmp_path / "model")
    processor = vision.processor("qwen3_5", folder)
    (folder / "preprocessor_config.json").unlink()
    processor.save_pretrained(folder)
    assert not (folder / "preprocessor_config.json").exists()
    assert distance(computed("qwen3_5", "--precise", folder=folder), expected("qwen3_5")) < TOLERANCE


@every_tower
def test_a_converted_model_keeps_its_tower(name, computed, expected, vision_model, tmp_path):
    yoke(
        "convert", "--hf-path", vision_model(name), "--mlx-path", tmp_path / "converted", "--dtype", "float32"
    )
    assert distance(computed(name, "--precise", folder=tmp_path / "converted"), expected(name)) < TOLERANCE


def save_with_mlx_vlm(model, config, source, target):
    from mlx_vlm import utils

    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
    utils.save_weights(target, model)
    utils.save_config(config, target / "config.json")
    return target


@every_tower
def test_the_files_of_mlx_vlm_give_the_same(name, computed, expected, vision_model, tmp_path):
    """These are the steps of mlx_vlm.convert. It would leave most of a tower in floats."""
    from mlx_vlm import quant_utils, utils

    options = {"aligned": True, "tie_word_embeddings": "gemma" in name, "loudness": 1, "head_dim": 32}
    source = vision_model(name, **options)
    model, config = utils.load_model(source), utils.load_config(source)
    floats = save_with_mlx_vlm(model, dict(config), source, tmp_path / "floats")
    assert distance(computed(name, "--precise", folder=floats), expected(name, **options)) < TOLERANCE

    model, with_quantization = quant_utils.quantize_model(
        model, config, 32, 8, quant_predicate=lambda path, *_, **__: not re.search("pos(ition)?_embed", path)
    )
    quantized = save_with_mlx_vlm(model, with_quantization, source, tmp_path / "quantized")
    restored = save_with_mlx_vlm(quant_utils.dequantize_model(model), config, source, tmp_path / "restored")
    assert (
        distance(*(computed(name, "--precise", folder=folder) for folder in [quantized, restored]))
        < TOLERANCE
    )
