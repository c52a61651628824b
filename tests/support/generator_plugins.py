"""Generator plug-ins with known behaviour."""

import threading
from pathlib import Path
from typing import ClassVar

from PIL import Image

from tiif_ray.errors import ItemError
from tiif_ray.records import Picture


class SolidGenerator:
    """Fills each image with the gray level of its seed, and records its calls."""

    calls: ClassVar[list] = []

    def __init__(self, max_batch_size=1000, output_type="image"):
        self.max_batch_size, self.output_type = max_batch_size, output_type
        self.calls.append("created")

    def load(self, checkpoint):
        self.calls.append(f"loaded {int(Path(checkpoint).read_text())}")

    def generate(self, prompts, seeds, settings):
        if len(prompts) > self.max_batch_size:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        if "assert" in prompts:
            raise RuntimeError("CUDA error: device-side assert triggered")
        self.calls.append((list(prompts), settings, threading.get_ident()))
        images = [Image.new("RGB", (4, 4), (seed,) * 3) for seed in seeds]
        return {
            "image": images,
            "text": [Picture(image, text="reasoning") for image in images],
            "failures": [ItemError("NaN pixels"), b"not an image", *images[2:]],
            "too few": images[1:],
            "numbers": seeds,
        }[self.output_type]

    def close(self):
        self.calls.append("closed")
