"""Image files as Pillow writes them, against what Pillow reads from them."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from vision import encoded, picture

PHOTO = picture(53, 38)
CUT_OUT = Image.merge(
    "RGBA", [*PHOTO.split(), picture(53, 38, 1).getchannel("R").point(lambda a: 2 * a - 60)]
)
FRAMES = {"save_all": True, "append_images": [picture(53, 38, 2)]}
FILES = {
    "jpeg": encoded(PHOTO, "JPEG"),
    "jpeg without subsampling": encoded(PHOTO, "JPEG", subsampling=0, quality=95, optimize=True),
    "jpeg with restart markers": encoded(PHOTO, "JPEG", restart_marker_rows=1),
    "jpeg in RGB": encoded(PHOTO, "JPEG", keep_rgb=True),
    "progressive jpeg": encoded(PHOTO, "JPEG", progressive=True),
    "grey jpeg": encoded(PHOTO.convert("L"), "JPEG"),
    "cmyk jpeg": encoded(Image.merge("CMYK", CUT_OUT.split()), "JPEG"),
    "jpeg with a second picture": encoded(PHOTO, "MPO", **FRAMES),
    "jpeg with a video after it": encoded(PHOTO, "JPEG") + b"\0\0\0\x18ftypmp42" + bytes(500),
    **{f"png {mode}": encoded(PHOTO.convert(mode)) for mode in ["RGB", "L", "1", "P"]},
    **{f"png {mode} with alpha": encoded(CUT_OUT.convert(mode)) for mode in ["RGBA", "LA", "P"]},
    "png of 16 colours": encoded(PHOTO.quantize(16), bits=4),
    "png with a transparent colour": encoded(PHOTO, transparency=PHOTO.getpixel((3, 4))),
    "png with a profile": encoded(PHOTO, icc_profile=b"not a profile"),
    "animated png": encoded(PHOTO, **FRAMES),
    "webp": encoded(PHOTO, "WEBP"),
    "webp with alpha": encoded(CUT_OUT, "WEBP"),
    "lossless webp": encoded(CUT_OUT, "WEBP", lossless=True),
    "animated webp": encoded(PHOTO, "WEBP", **FRAMES),
    "gif": encoded(PHOTO, "GIF", interlace=False),
    "interlaced gif": encoded(PHOTO, "GIF", interlace=True),
    "gif with transparency": encoded(
        PHOTO.convert("P"), "GIF", transparency=PHOTO.convert("P").getpixel((3, 4))
    ),
    "animated gif": encoded(PHOTO, "GIF", comment="one", loop=0, **FRAMES),
}


def as_pillow_reads(file):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA")
    return np.array(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image))[None, :, :, :3]


def png(width, height, depth, colour, rows, interlaced=False):
    """Pillow writes neither 16-bit colour nor interlacing."""
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlaced)]
    chunks += [b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)), b"IEND"]
    framed = [
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


ADAM7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]
FILES["interlaced png"] = png(
    53, 38, 8, 2, [row for x, y, dx, dy in ADAM7 for row in np.array(PHOTO)[y::dy, x::dx]], True
)
FILES["16-bit png"] = png(53, 38, 16, 2, (np.array(PHOTO, int) * 257).astype(">u2"))


@pytest.mark.parametrize("name", FILES)
def test_pixels_are_pillows_on_white(name, decode):
    np.testing.assert_array_equal(*decode([FILES[name]]), as_pillow_reads(FILES[name]))


def test_16_bit_grey_keeps_its_shades(decode):
    """Pillow clips it to white when it converts."""
    grey = np.array(PHOTO.convert("L"))
    [pixels] = decode([encoded(Image.fromarray(grey.astype(np.uint16) * 257))])
    np.testing.assert_array_equal(pixels[0], np.stack([grey] * 3, -1))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("endian", "<>")
def test_every_orientation_is_applied(kind, endian, decode):
    files = []
    for orientation in range(10):
        exif = Image.Exif()
        exif.endian = endian
        exif.update({ExifTags.Base.Make: "A camera", ExifTags.Base.Orientation: orientation})
        files.append(encoded(PHOTO, kind, exif=exif))
    results = decode(files)
    assert len({pixels.tobytes() for pixels in results}) == 8
    for file, pixels in zip(files, results, strict=True):
        np.testing.assert_array_equal(pixels, as_pillow_reads(file))


def test_other_formats_are_named(decode):
    files = {kind: encoded(PHOTO, kind) for kind in ["AVIF", "TIFF", "BMP", "PDF"]}
    files |= {"HEIC": b"\0\0\0\x18ftypheic", "SVG": b"<svg/>", "video": b"\0\0\0\x18ftypmp42"}
    files |= {"audio": b"RIFF\0\0\0\0WAVE", "of no known format": b"Hello"}
    assert decode([*files.values(), b""]) == [
        *(f"it is {kind}, but must be JPEG, PNG, WebP or GIF" for kind in files),
        "it is empty",
    ]


@pytest.mark.parametrize("name", ["jpeg", "progressive jpeg", "png RGB", "webp", "lossless webp", "gif"])
def test_a_cut_file_is_refused_or_has_all_its_pixels(name, decode):
    whole = FILES[name]
    sizes = [*range(13, 60), *random.Random(1).sample(range(60, len(whole)), 60), len(whole) - 1]
    for size, result in zip(sizes, decode([whole[:size] for size in sizes]), strict=True):
        if isinstance(result, str):
            assert result.startswith("it is a damaged or unsupported"), size
        else:
            np.testing.assert_array_equal(result, as_pillow_reads(whole), str(size))


def test_a_jpeg_file_without_its_end_marker_is_whole(decode):
    np.testing.assert_array_equal(*decode([FILES["jpeg"][:-2]]), as_pillow_reads(FILES["jpeg"]))


def test_sizes_are_checked_before_decoding(decode):
    """Each file claims more pixels than it holds, and would otherwise be called damaged."""
    jpeg, gif, webp = FILES["jpeg"], FILES["gif"], FILES["animated webp"]
    frame = jpeg.index(b"\xff\xc0") + 5
    files = [
        png(15000, 14001, 8, 2, []),
        jpeg[:frame] + struct.pack(">HH", 14001, 15000) + jpeg[frame + 4 :],
        gif[:6] + struct.pack("<HH", 15000, 14001) + gif[10:],
        webp[:24] + (14999).to_bytes(3, "little") + (14000).to_bytes(3, "little") + webp[30:],
        png(65536, 1, 8, 2, []),
    ]
    limits = "pixels, but the limits are 210 million in all and 65535 for a side"
    assert decode(files) == [f"it has 15000 x 14001 {limits}"] * 4 + [f"it has 65536 x 1 {limits}"]


def test_scans_are_limited(decode):
    whole = FILES["progressive jpeg"]
    first = whole.index(b"\xff\xda")
    scan = whole[first : whole.index(b"\xff\xc4", first)]
    [error] = decode([whole[:first] + scan * 101 + whole[first:]])
    assert "limit of 100 scans" in error
