"""Sizes and pixels after each model's image processor, against transformers' own with torchvision."""

import numpy as np
import pytest
import vision
from PIL import Image

pytestmark = pytest.mark.full
NAMES = ["qwen3_5", "muse_spark", "pixtral", "gemma4", "idefics3"]
# Of 255 levels, on noise. torchvision resizes bytes with weights of 16 bits, where ours have 22. Idefics
# resizes up to three times.
TOLERANCES = {"idefics3": 4, "others": 2}


def sizes():
    """Squares are where Muse's grids tie."""
    random = np.random.RandomState(3)
    drawn = np.exp(random.uniform(np.log(8), np.log(420), (120, 2))).astype(int).tolist()
    return [*drawn, *([side, side] for side in range(5, 110, 4)), [1, 1], [2, 40], [200, 4]]


def reference_frames(name, processor, image):
    """Undoes the cutting into patches."""
    options = {"patch_size": 6} if name == "pixtral" else {}  # as PixtralProcessor passes it
    out = processor([image], do_rescale=False, do_normalize=False, return_tensors="pt", **options)
    pixels = out["pixel_values"].numpy()
    if name == "qwen3_5":
        _, rows, columns = out["image_grid_thw"][0].tolist()
        patches = pixels.reshape(rows // 2, columns // 2, 2, 2, 3, 2, 4, 4)[:, :, :, :, :, 0]
        return patches.transpose(0, 2, 5, 1, 3, 6, 4).reshape(1, rows * 4, columns * 4, 3)
    if name == "muse_spark":
        _, rows, columns = out["image_grid_thw"][0].tolist()
        patches = pixels.reshape(rows, columns, 2, 3, 3, 3)[:, :, 0]
        return patches.transpose(0, 3, 1, 4, 2).reshape(1, rows * 3, columns * 3, 3)
    if name == "gemma4":
        columns, rows = (out["image_position_ids"][0].max(0).values + 1).tolist()
        patches = pixels[0, : rows * columns].reshape(rows, columns, 2, 2, 3)
        return patches.transpose(0, 2, 1, 3, 4).reshape(1, rows * 2, columns * 2, 3)
    return pixels.reshape(-1, *pixels.shape[-3:]).transpose(0, 2, 3, 1)


@pytest.mark.parametrize("name", NAMES)
def test_sizes_and_pixels_are_the_processors(name, vision_model, decode):
    import transformers

    tower, folder = vision.TOWERS[name], vision_model(name)
    processor = getattr(transformers, tower.image_processor.removesuffix("Pil")).from_pretrained(folder)
    images = [vision.picture(*size, seed) for seed, size in enumerate(sizes())]
    for image, ours in zip(images, decode(list(map(vision.encoded, images)), folder), strict=True):
        theirs = reference_frames(name, processor, image)
        assert ours.shape == theirs.shape, image.size
        assert abs(ours - theirs).max() <= TOLERANCES.get(name, TOLERANCES["others"]), image.size


@pytest.mark.parametrize(("name", "method"), [("qwen3_5", Image.BICUBIC), ("muse_spark", Image.LANCZOS)])
def test_resizing_is_pillows_with_the_width_first(name, method, vision_model, decode):
    images = [vision.picture(*size, seed) for seed, size in enumerate(sizes())]
    for image, [ours] in zip(
        images, decode(list(map(vision.encoded, images)), vision_model(name)), strict=True
    ):
        height, width, _ = ours.shape
        theirs = image.resize((width, image.height), method).resize((width, height), method)
        np.testing.assert_array_equal(ours, np.array(theirs))


@pytest.mark.parametrize("name", NAMES)
def test_a_very_narrow_image_stays_within_the_limit_of_tokens(name, vision_model, decode):
    """The references refuse these, or go beyond their own limits."""
    files = [vision.encoded(vision.picture(*size)) for size in [(60000, 2), (1, 9000), (400, 400)]]
    *narrow, square = decode(files, vision_model(name))
    assert all(0 < frames.size <= 1.15 * square.size for frames in narrow)
