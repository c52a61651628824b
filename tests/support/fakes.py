"""Instant, deterministic backends with injectable faults, for tests of the engine.

A checkpoint is a text file that holds a skill from 0 to 1. The generator encodes the item's seed in
its image, and makes the image green with that probability. The judge answers yes for green, with
seeded noise for each question. Every verdict therefore depends on weights, seed and question.
"""

import json
import os
import random
import sys
import time
from pathlib import Path

from PIL import Image

from tiif_ray import errors
from tiif_ray.records import Picture

GREEN = (0, 200, 0)
IMAGE_SIZE = 8


def log_event(log, **fields):
    if log:
        with Path(log).open("a") as file:
            file.write(json.dumps({"pid": os.getpid(), "time": time.time(), **fields}) + "\n")


def read_events(log, event):
    lines = Path(log).read_text().splitlines() if Path(log).exists() else []
    return [entry for entry in map(json.loads, lines) if entry["event"] == event]


def is_ray_worker():
    return "ray" in sys.modules and "default_worker" in sys.argv[0]


def get_placement():
    node = sys.modules["ray"].get_runtime_context().get_node_id() if is_ray_worker() else None
    return {"node": node, "gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}


def crash_worker():
    """Under the inline executor, WorkerError stands for the death of the process."""
    if not is_ray_worker():
        raise errors.WorkerError("simulated crash")
    print("last output before the crash", file=sys.stderr, flush=True)
    os._exit(1)


def create_marker(path):
    """Return False if it already exists."""
    try:
        Path(path).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class FakeGenerator:
    """A prompt that contains CRASH, RAISE, REFUSE, NAN or HANG triggers that fault; HANG once."""

    def __init__(self, log=None, delay=0.0):
        self.log, self.delay, self.skill = log, delay, 0.7
        self.placement = get_placement()
        log_event(log, event="generator_start", home=str(Path.home()), **self.placement)

    def load(self, checkpoint):
        text = Path(checkpoint).read_text()
        if text == "crash":
            crash_worker()
        self.skill = float(text)
        log_event(self.log, event="load", checkpoint=Path(checkpoint).name)

    def generate(self, prompts, seeds, settings):
        text = " ".join(prompts)
        if "CRASH" in text:
            crash_worker()
        if "RAISE" in text:
            raise ValueError(f"cannot generate this with {os.environ.get('GENERATOR_API_KEY')}")
        if "HANG" in text and create_marker(f"{self.log}.hung"):
            time.sleep(600)
        time.sleep(self.delay * len(prompts))
        log_event(
            self.log, event="generate", count=len(prompts), seeds=list(seeds), **self.placement
        )
        skill = self.skill + settings.get("boost", 0)

        def generate_image(prompt, seed):
            if "NAN" in prompt:
                return errors.ItemError("NaN pixels")
            return (
                Picture(refusal="moderation") if "REFUSE" in prompt else render_image(seed, skill)
            )

        return list(map(generate_image, prompts, seeds))


def render_image(seed, skill):
    color = GREEN if random.Random(seed).random() < skill else "blue"
    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), color)
    image.putpixel((1, 1), tuple(seed.to_bytes(4)[1:]))
    return image


class FakeJudge:
    """For a question that starts with a name from `tiif_ray.errors`, or with RAISE, it raises."""

    def __init__(self, log=None, delay=0.0, noise=0.1, always=None, dies=False, load_delay=0.0):
        self.log, self.delay, self.noise, self.always = log, delay, noise, always
        log_event(log, event="judge_start", **get_placement())
        time.sleep(load_delay)
        if dies:
            raise RuntimeError("no memory for the weights")

    def judge(self, image, questions):
        time.sleep(self.delay)
        log_event(self.log, event="judge", size=image.width)
        if self.always is not None:
            return [self.always] * len(questions)
        if image.width != IMAGE_SIZE:  # A control image: blank, or a red circle.
            return [image.getpixel((256, 256)) == (255, 0, 0)] * len(questions)
        fault = questions[0].split()[0]
        if fault == "RAISE" or fault.endswith("Error"):
            raise getattr(errors, fault, ValueError)("injected fault")
        is_green = image.getpixel((0, 0)) == GREEN
        samples = (random.Random(f"{image.getpixel((1, 1))}{q}").random() for q in questions)
        return [0.9 if is_green != (sample < self.noise) else 0.1 for sample in samples]


class FakeOcr:
    def __init__(self, log=None, delay=0.0):
        self.log, self.delay = log, delay
        log_event(log, event="ocr_start")

    def read(self, image):
        time.sleep(self.delay)
        if image.width != IMAGE_SIZE:
            return ["GARDEN"]
        return ["open"] if image.getpixel((0, 0)) == GREEN else ["opal", "x"]


class FakeJudgeAndOcr(FakeJudge):
    read = FakeOcr.read


class FakeScorer:
    def score(self, image, prompt):
        return float(image.getpixel((0, 0)) == GREEN)


class EmptyOcr:
    def read(self, image):
        return []
