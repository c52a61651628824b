"""Synthetic images with known content, and a helper that runs an evaluator on them."""

import asyncio

from PIL import Image, ImageDraw, ImageFont

from tiif_ray.backends import ResourceAllocation
from tiif_ray.config.evaluators import parse_judge_config
from tiif_ray.evaluators.judges.registry import create_judge_spec
from tiif_ray.records import EvaluationInput
from tiif_ray.utils.images import encode_image

SMOLVLM = {
    "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "processor": {"do_image_splitting": False},
}


def render_shape(color, shape="circle", size=(256, 256)):
    image = Image.new("RGB", size, "white")
    x, y, radius = size[0] // 2, size[1] // 2, min(size) // 3
    left, top, right, bottom = box = (x - radius, y - radius, x + radius, y + radius)
    draw = ImageDraw.Draw(image)
    if shape == "triangle":
        draw.polygon([(x, top), (left, bottom), (right, bottom)], fill=color)
    else:
        (draw.ellipse if shape == "circle" else draw.rectangle)(box, color)
    return encode_image(image)


def render_text(*lines, color="black", size=(384, 192)):
    image = Image.new("RGB", size, "white")
    font = ImageFont.load_default(44)
    ImageDraw.Draw(image).multiline_text((24, 24), "\n".join(lines), color, font, spacing=28)
    return encode_image(image)


def create_input(*questions, prompt="an image", seed=0):
    return EvaluationInput(questions, prompt, seed)


def create_judge(**config):
    return create_judge_spec(parse_judge_config(config))


def run_evaluator(spec, *cases, allocation=None, sequential=False):
    """Evaluate each (image, input). An exception is returned as that result."""

    async def evaluate_all():
        evaluator = spec.open(allocation or ResourceAllocation())
        try:
            results = []
            for batch in [[case] for case in cases] if sequential else [cases]:
                calls = (evaluator.evaluate(*case) for case in batch)
                results += await asyncio.gather(*calls, return_exceptions=True)
            return results
        finally:
            evaluator.close()

    return asyncio.run(evaluate_all())


def write_templates(directory):
    """Write a substitute for upstream's judging script, which may not be redistributed."""
    path = directory / "eval_with_vlm.py"
    templates = {
        "raw_prompt": "Answer yes or no, one line for each question.\n##YNQuestions##",
        "raw_prompt_1": "##YNQuestions##\nAnswer each question with yes or no on its own line.",
        "raw_prompt_2": "Look at the picture.\n##YNQuestions##\nReply yes or no to each.",
    }
    path.write_text("".join(f"{name} = {text!r}\n" for name, text in templates.items()))
    return str(path)
