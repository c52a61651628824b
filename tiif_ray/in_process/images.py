"""Convert the images that trainers hold (PIL, paths, arrays and tensors) to evaluator input."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tiif_ray.errors import CorruptImageError, InputError, ItemError
from tiif_ray.records import EncodedImage
from tiif_ray.utils.hashing import hash_bytes
from tiif_ray.utils.images import MAX_BYTES, MAX_PIXELS, decode_image, encode_image

ImageSource = Image.Image | Path | bytes | ItemError
"""A validated input. An ItemError stands for an image that cannot be judged."""

_CHANNEL_COUNTS = (1, 3, 4)
_RANGE_TOLERANCE = 0.01  # Resampling and half precision overshoot the range slightly.


def split_images(images: Any) -> list[ImageSource]:
    """Validate one image or a batch, and copy its pixels. Raises InputError if it is ambiguous."""
    is_single = isinstance(images, Image.Image | str | bytes | os.PathLike)
    if is_single or getattr(images, "ndim", None) in (2, 3):
        images = [images]
    if not isinstance(images, Iterable):
        raise InputError(f"images: expected images or a batch, got {type(images).__name__}.")
    return [_convert_image(image, f"images[{index}]") for index, image in enumerate(images)]


def _convert_image(image: Any, name: str) -> ImageSource:
    if isinstance(image, str | os.PathLike):
        return Path(image)
    if isinstance(image, bytes):
        return image
    if isinstance(image, Image.Image):
        if image.mode in ("F", "I"):
            raise InputError(f"{name}: the range of mode {image.mode} is ambiguous. Pass RGB.")
        try:
            return image.copy()
        except OSError as error:  # Pillow reads a file lazily.
            return CorruptImageError(f"unreadable image: {error}")
    if hasattr(image, "detach"):  # A tensor. NumPy has no bfloat16.
        image = image.detach().cpu()
        image = (image.float() if image.is_floating_point() else image).numpy()
    if not isinstance(image, np.ndarray):
        raise InputError(
            f"{name}: expected a PIL image, path, array or tensor, got {type(image).__name__}."
        )
    array = _move_channels_last(image, name)
    if array.dtype.kind == "f":
        if not np.isfinite(array).all():
            return ItemError("the image has NaN or infinite pixels")
        low, high = float(array.min()), float(array.max())
        if low < -_RANGE_TOLERANCE or high > 1 + _RANGE_TOLERANCE:
            raise InputError(
                f"{name}: float pixels must be in 0 to 1, and these are in {low:.3g} to "
                f"{high:.3g}. Rescale and clamp them, or pass uint8."
            )
        array = np.rint(array.astype(np.float32, copy=False).clip(0, 1) * 255).astype(np.uint8)
    if array.dtype != np.uint8:
        raise InputError(
            f"{name}: the range of dtype {array.dtype} is ambiguous. Pass uint8, or 0 to 1 floats."
        )
    return Image.fromarray(array.squeeze(2) if array.shape[2] == 1 else array).copy()


def _move_channels_last(array: np.ndarray, name: str) -> np.ndarray:
    shape = array.shape
    if not 0 < array.size <= 4 * MAX_PIXELS:
        raise InputError(f"{name}: shape {shape} is empty, or over {MAX_PIXELS:,} pixels.")
    if array.ndim == 2:
        return array[:, :, None]
    if array.ndim != 3 or (shape[0] in _CHANNEL_COUNTS) == (shape[2] in _CHANNEL_COUNTS):
        raise InputError(
            f"{name}: shape {shape} is ambiguous. Pass CHW or HWC, where only C is 1, 3 or 4, or "
            "a PIL image."
        )
    return array.transpose(1, 2, 0) if shape[0] in _CHANNEL_COUNTS else array


def load_image(source: ImageSource) -> EncodedImage:
    """Return the pixels that a job would judge, without encoding them. Raises ItemError."""
    if isinstance(source, ItemError):
        raise source
    if isinstance(source, Path):
        try:
            if source.stat().st_size > MAX_BYTES:
                raise CorruptImageError(f"{source} exceeds the limit of {MAX_BYTES >> 20} MiB")
            source = source.read_bytes()
        except OSError as error:
            raise CorruptImageError(str(error)) from error
    if isinstance(source, bytes):
        pixels = decode_image(source)
    elif source.has_transparency_data or source.mode == "I;16":
        pixels = decode_image(encode_image(source).data)
    else:
        pixels = source if source.mode == "RGB" else source.convert("RGB")
    # vLLM caches by this id, so it must identify the content.
    return EncodedImage(f"{hash_bytes(pixels.tobytes())}-{pixels.width}.png", b"", pixels)
