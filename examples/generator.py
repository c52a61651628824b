"""A generator of your own, as a plug-in and as a program. From the repository's root:

- {name: plug-in, backend: "examples.generator:Swatches", options: {size: 128}}
- {name: program, command: [python, examples/generator.py]}

Its "weights" are a file that lists the colours it has learnt.
"""

import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageColor, ImageDraw


class Swatches:
    """Paints a disc for each colour in the prompt that it knows."""

    def __init__(self, size: int = 256) -> None:
        self.size = size
        self.known = set(ImageColor.colormap)

    def load(self, checkpoint: str) -> None:
        self.known = set(Path(checkpoint).read_text().split())

    def generate(
        self, prompts: list[str], seeds: list[int], settings: dict[str, Any]
    ) -> list[Image.Image]:
        radius = settings.get("radius", 0.2) * self.size
        images = []
        for prompt, seed in zip(prompts, seeds, strict=True):
            noise = random.Random(seed)  # One for each image, so that its batch does not matter.
            image = Image.new("RGB", (self.size, self.size), "white")
            for colour in filter(self.known.__contains__, prompt.lower().split()):
                centre = [noise.uniform(radius, self.size - radius) for _ in "xy"]
                ImageDraw.Draw(image).circle(centre, radius, colour)
            images.append(image)
        return images


if __name__ == "__main__":
    import tiif_adapter

    model = Swatches()
    tiif_adapter.serve(model.generate, model.load)
