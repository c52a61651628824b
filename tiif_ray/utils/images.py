"""Encode and decode image files."""

import io
import warnings

from PIL import Image, ImageOps

from tiif_ray.errors import CorruptImageError
from tiif_ray.records import EncodedImage
from tiif_ray.utils.hashing import hash_bytes

MAX_PIXELS = 8192 * 8192
MAX_BYTES = 256 << 20
# Cameras and phones write MPO: a JPEG with a second image appended.
_EXTENSIONS = {"PNG": "png", "JPEG": "jpg", "MPO": "jpg", "WEBP": "webp"}


def encode_image(image: Image.Image | bytes) -> EncodedImage:
    """Return a content-addressed file. Bytes are validated and kept unchanged."""
    if isinstance(image, bytes):
        return EncodedImage(
            f"{hash_bytes(image)}.{_EXTENSIONS[_open_image(image).format or '']}", image
        )
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)  # A third of the default's time.
    data = buffer.getvalue()
    return EncodedImage(f"{hash_bytes(data)}.png", data)


def decode_image(data: bytes) -> Image.Image:
    """Decode as a viewer would: EXIF-rotated, in RGB, and composited on white."""
    image = _open_image(data)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "I;16":  # Pillow clips 16-bit grey where it should scale.
        image = image.point(lambda level: level / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _open_image(data: bytes) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "WEBP"))
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"{image.width}x{image.height} is over {MAX_PIXELS:,} pixels")
        image.load()
    except Image.UnidentifiedImageError as error:
        raise CorruptImageError("not a PNG, JPEG or WebP image") from error
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise CorruptImageError(f"unreadable image: {error}") from error
    return image
