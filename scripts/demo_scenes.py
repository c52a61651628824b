"""The scenes that the demo's model is trained on, and that its judge is measured on."""

from dataclasses import dataclass
from typing import Literal

from PIL import Image, ImageDraw, ImageFont

IMAGE_SIZE = 64
COLORS = {
    "red": (220, 30, 30),
    "green": (20, 160, 50),
    "blue": (30, 70, 220),
    "yellow": (245, 210, 20),
}
SHAPES = ("circle", "square", "triangle")
WORDS = ("SUN", "CAT", "BOX", "RAY")


@dataclass(frozen=True)
class Scene:
    layout: Literal["single", "row", "column", "word"]
    objects: tuple[tuple[str, str], ...] = ()
    """The color and shape of each object, from left to right or from top to bottom."""
    word: str = ""

    @property
    def caption(self) -> str:
        names = [" ".join(color_and_shape) for color_and_shape in self.objects]
        if self.layout == "word":
            return f'a sign with the text on it: "{self.word}"'
        return f"two {names[0]}s" if self.layout == "row" else "a " + " above a ".join(names)


def render_scene(scene: Scene, offset: tuple[int, int], single_radius: int) -> Image.Image:
    """Render at four times `IMAGE_SIZE` and downsample, for smooth edges."""
    image = Image.new("RGB", (256, 256), "white")
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(100)
    draw.text((128, 128), scene.word, fill="black", font=font, anchor="mm", stroke_width=3)
    circles = {
        "single": [(128, 128, single_radius)],
        "row": [(66, 128, 48), (190, 128, 48)],
        "column": [(128, 66, 50), (128, 190, 50)],
        "word": [],
    }[scene.layout]
    for (color, shape), (x, y, radius) in zip(scene.objects, circles, strict=True):
        x, y = x + offset[0], y + offset[1]
        left, top, right, bottom = box = (x - radius, y - radius, x + radius, y + radius)
        if shape == "triangle":
            draw.polygon([(x, top), (left, bottom), (right, bottom)], fill=COLORS[color])
        else:
            (draw.ellipse if shape == "circle" else draw.rectangle)(box, fill=COLORS[color])
    return image.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.LANCZOS)
