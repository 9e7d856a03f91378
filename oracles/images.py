#!/usr/bin/env python3
"""Write engine/image/tests/fixtures: one picture in the forms that people save, and what transformers makes of it."""

import hashlib
import struct
import zlib

import numpy as np
from llama_cpp import ROOT
from PIL import ExifTags, Image, ImageDraw
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

FOLDER = ROOT / "engine" / "image" / "tests" / "fixtures"
WIDTH, HEIGHT = 90, 52
PATCH_SIDE, GROUP_SIDE = 16, 2
TOKEN_SIDE = PATCH_SIDE * GROUP_SIDE
JPEG = {"quality": 95, "subsampling": 0}
# How a picture is stored, for each EXIF orientation that turns it upright again.
STORED = {
    3: Image.Transpose.ROTATE_180,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    8: Image.Transpose.ROTATE_270,
}
# A file, and the fewest and the most tokens.
RESIZES = [
    ("picture.png", 1, 4096),
    ("picture.png", 64, 4096),
    ("picture.png", 1, 2),
    ("alpha.png", 8, 4096),
    ("checks.png", 8, 4096),
    ("checks.png", 1, 6),
    ("column.png", 1, 4096),
    ("tall.png", 1, 250),
]
SIZES = [(1920, 1080), (1280, 720), (3840, 2160), (3024, 4032), (50, 30), (1, 1), (48, 80), (112, 144)]
SIZES += [(2048, 2048), (2065, 2048), (4096, 1024), (8192, 8192), (2000, 10), (17, 3400), (15, 700), (1170, 2532)]
TOKEN_RANGES = [(8, 4096), (64, 16384), (512, 1024)]


def picture() -> Image.Image:
    """It has no symmetry, so any turn or flip shows."""
    y, x = np.mgrid[:HEIGHT, :WIDTH]
    colours = np.stack([x * 255 // WIDTH, y * 255 // HEIGHT, 255 - x - 2 * y], axis=-1)
    drawn = Image.fromarray(colours.astype(np.uint8))
    ImageDraw.Draw(drawn).rectangle((8, 6, 29, 19), fill="white")
    ImageDraw.Draw(drawn).ellipse((56, 24, 80, 44), fill="black")
    return drawn


def checks(width: int, height: int) -> Image.Image:
    """Hard edges, at which the filter overshoots."""
    y, x = np.mgrid[:height, :width]
    colours = np.stack([(x // side + y // (side + 2)) % 2 * 255 for side in (1, 3, 11)], axis=-1)
    return Image.fromarray(colours.astype(np.uint8))


def write_16_bits(name: str, image: Image.Image) -> None:
    """Pillow writes no colour PNG of this depth. The low bytes differ from the high, so their order shows."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    values = np.maximum(np.asarray(image).astype(int) * 257 - 100, 0).astype(">u2")
    header = struct.pack(">IIBBBBB", *image.size, 16, {"L": 0, "RGB": 2}[image.mode], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in values), 9)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    (FOLDER / name).write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


def exif(orientation: int) -> bytes:
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return bytes(tags.tobytes())


def write_shown(name: str, shown: str) -> None:
    layer = Image.open(FOLDER / name).convert("RGBA")
    Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer).convert("RGB").save(FOLDER / shown)


def write_files() -> None:
    plain = picture()
    plain.save(FOLDER / "picture.png")
    write_16_bits("16-bits.png", plain)
    plain.save(FOLDER / "lossless.webp", lossless=True)
    plain.save(FOLDER / "lossy.webp", quality=95)
    plain.save(FOLDER / "baseline.jpg", **JPEG)
    plain.save(FOLDER / "progressive.jpg", progressive=True, **JPEG)
    plain.convert("CMYK").save(FOLDER / "cmyk.jpg", **JPEG)
    for orientation, turn in STORED.items():
        plain.transpose(turn).save(FOLDER / f"turned-{orientation}.jpg", exif=exif(orientation), **JPEG)
    plain.transpose(STORED[6]).save(FOLDER / "sideways.png", exif=exif(6))
    plain.transpose(STORED[8]).save(FOLDER / "sideways.webp", exif=exif(8), lossless=True)

    grey = plain.convert("L")
    grey.save(FOLDER / "grey.png")
    grey.save(FOLDER / "grey.jpg", **JPEG)
    write_16_bits("grey-16-bits.png", grey)
    write_shown("grey.png", "shows-grey.png")

    palette = plain.quantize(16)
    palette.save(FOLDER / "palette.png")
    palette.save(FOLDER / "animated.gif", save_all=True, append_images=[palette.transpose(STORED[3])])
    palette.save(FOLDER / "hole.gif", transparency=palette.getpixel((68, 34)))
    write_shown("palette.png", "shows-palette.png")
    write_shown("hole.gif", "shows-hole.png")

    fading = Image.merge("RGBA", (*plain.split(), grey.transpose(STORED[3])))
    fading.save(FOLDER / "alpha.png")
    fading.save(FOLDER / "alpha.webp", lossless=True)
    write_shown("alpha.png", "shows-alpha.png")

    checks(333, 250).save(FOLDER / "checks.png")
    checks(64, 100).save(FOLDER / "column.png")
    checks(40, 4100).save(FOLDER / "tall.png")


def resized(name: str, min_tokens: int, max_tokens: int) -> str:
    """Runs the processor without its normalising, and puts its patches back in their places."""
    areas = {"shortest_edge": min_tokens * TOKEN_SIDE**2, "longest_edge": max_tokens * TOKEN_SIDE**2}
    processor = Qwen2VLImageProcessorPil(size=areas, patch_size=PATCH_SIDE, do_rescale=False, do_normalize=False)
    output = processor(images=[Image.open(FOLDER / name)], return_tensors="np")
    rows, columns = output["image_grid_thw"][0][1:] // GROUP_SIDE
    patches = output["pixel_values"].reshape(rows, columns, GROUP_SIDE, GROUP_SIDE, 3, 2, PATCH_SIDE, PATCH_SIDE)
    pixels = patches[..., 0, :, :].transpose(0, 2, 5, 1, 3, 6, 4).astype(np.uint8)
    digest = hashlib.sha256(pixels.tobytes()).hexdigest()[:16]
    return f"{name} {min_tokens} {max_tokens} {columns * TOKEN_SIDE} {rows * TOKEN_SIDE} {digest}\n"


def grid(width: int, height: int, min_tokens: int, max_tokens: int) -> str:
    down, across = smart_resize(height, width, TOKEN_SIDE, min_tokens * TOKEN_SIDE**2, max_tokens * TOKEN_SIDE**2)
    return f"{width} {height} {min_tokens} {max_tokens} {across // TOKEN_SIDE} {down // TOKEN_SIDE}\n"


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    write_files()
    (FOLDER / "pixels.txt").write_text("".join(resized(*case) for case in RESIZES))
    (FOLDER / "sizes.txt").write_text("".join(grid(*size, *tokens) for size in SIZES for tokens in TOKEN_RANGES))


if __name__ == "__main__":
    main()
