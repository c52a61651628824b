"""Create thumbnails, within budgets for the page's size and build time."""

import base64
import io
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from tiif_ray.errors import CorruptImageError
from tiif_ray.records import EncodedImage
from tiif_ray.utils.concurrency import map_in_threads
from tiif_ray.utils.images import decode_image

MAX_BYTES = 30_000_000
MAX_COUNT = 2000
MAX_PIXELS = 1000 * 1024 * 1024  # Decoding dominates the build time.
THUMBNAIL_SIZE = 256
_THREAD_COUNT = 8


def create_thumbnails(
    image_ids: Iterable[str], read_image: Callable[[str], EncodedImage], budget_fraction: float
) -> dict[str, str]:
    """Return base64 WebP files by image id, for the longest prefix that fits the budgets."""

    def create_thumbnail(image_id: str) -> tuple[str, str, int]:
        try:
            image = decode_image(read_image(image_id).data)
        except (CorruptImageError, OSError):  # The page shows a placeholder.
            return image_id, "", 0
        pixels, buffer = image.width * image.height, io.BytesIO()
        image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE), reducing_gap=1.5)
        # A tiny image is displayed enlarged, which would magnify compression artifacts.
        image.save(
            buffer, "WEBP", quality=72, method=2, lossless=max(image.size) <= THUMBNAIL_SIZE // 4
        )
        return image_id, base64.b64encode(buffer.getvalue()).decode(), pixels

    thumbnails: dict[str, str] = {}
    byte_count = pixel_count = 0
    pending_ids = islice(_iterate_unique(image_ids), int(MAX_COUNT * budget_fraction))
    for image_id, encoded, pixels in map_in_threads(create_thumbnail, pending_ids, _THREAD_COUNT):
        byte_count, pixel_count = byte_count + len(encoded), pixel_count + pixels
        if byte_count > MAX_BYTES * budget_fraction or pixel_count > MAX_PIXELS * budget_fraction:
            break
        if encoded:
            thumbnails[image_id] = encoded
    return thumbnails


def _iterate_unique(image_ids: Iterable[str]) -> Iterator[str]:
    seen = set()
    for image_id in image_ids:
        if image_id not in seen:
            seen.add(image_id)
            yield image_id
