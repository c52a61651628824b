"""A judge, an OCR engine and a scorer of your own. From the repository's root:

judge: {backend: "examples.inspectors:ColourJudge", options: {least: 0.02}}
ocr: {backend: "examples.inspectors:ConfidentReader"}
scorers: ["examples.inspectors:Contrast"]
"""

import re

import numpy as np
from PIL import ImageColor
from PIL.Image import Image


class ColourJudge:
    """Says yes if every colour that a question names covers enough of the image."""

    def __init__(self, least: float = 0.02) -> None:
        self.least = least

    def judge(self, image: Image, questions: list[str]) -> list[bool]:
        pixels = np.asarray(image).astype(int)

        def shows(colour: str) -> bool:
            near = np.abs(pixels - ImageColor.getrgb(colour)).max(axis=-1) < 100
            return near.mean() >= self.least

        return [
            all(shows(word) for word in re.findall(r"\w+", question) if word in ImageColor.colormap)
            for question in questions
        ]


class ConfidentReader:
    """RapidOCR, keeping only the lines that it is sure of."""

    def __init__(self, confidence: float = 0.9) -> None:
        from rapidocr import RapidOCR

        self.engine = RapidOCR(params={"Global.text_score": confidence})

    def read(self, image: Image) -> list[str]:
        return list(self.engine(image).txts or ())


class Contrast:
    def score(self, image: Image, prompt: str) -> float:
        return float(np.asarray(image.convert("L")).std() / 255)
