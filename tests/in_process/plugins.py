"""A judge and a generator whose results are a known function of their inputs."""

import random

from PIL import Image

from tiif_ray.errors import FatalError

CHANNELS = ("red", "green", "blue")


class ColorJudge:
    """P(yes) is the centre pixel's level in the channel that the question names."""

    def judge(self, image, questions):
        if questions[0] in ("RAISE", "FATAL"):
            raise (FatalError if questions[0] == "FATAL" else ValueError)("injected")
        pixel = image.getpixel((image.width // 2, image.height // 2))
        if image.width == 512:  # A control image: blank, or a red circle.
            return [pixel == (255, 0, 0)] * len(questions)
        levels = dict(zip(CHANNELS, pixel, strict=True))
        return [next((levels[c] / 255 for c in CHANNELS if c in q), 0.0) for q in questions]


class ColorGenerator:
    def generate(self, prompts, seeds, settings):
        return generate_colors(prompts, seeds, settings)


def generate_colors(prompts, seeds, settings):
    """The colour depends on the prompt, the seed and every setting."""
    keys = (f"{pair}{sorted(settings.items())}" for pair in zip(prompts, seeds, strict=True))
    return [Image.new("RGB", (8, 8), tuple(random.Random(key).randbytes(3))) for key in keys]
