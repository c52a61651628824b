"""Measure the demo's judge on rendered scenes whose answers are known.

    python -m scripts.measure_demo_judge [JOB] [--seed N]

Each prompt of the job's suite gets images that match it, and near misses in which one property is
wrong. The judge is asked the prompt's own questions about each.
"""

import argparse
import random
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import tiif_ray.demo
from scripts.demo_scenes import COLORS, SHAPES, WORDS, Scene, render_scene
from tests.support.images import create_input, run_evaluator
from tiif_ray.config.loader import load_job
from tiif_ray.evaluators.judges.registry import create_judge_spec
from tiif_ray.suites.loader import load_suite
from tiif_ray.utils.images import encode_image

MATCHES_PER_PROMPT = 2
_COLOR, _SHAPE, _WORD = (re.compile("|".join(values)) for values in (COLORS, SHAPES, WORDS))


def parse_scene(caption: str) -> Scene:
    if word := _WORD.search(caption):
        return Scene("word", word=word[0])
    objects = tuple(zip(_COLOR.findall(caption), _SHAPE.findall(caption), strict=True))
    if caption.startswith("Two"):
        return Scene("row", objects * 2)
    return Scene("single" if len(objects) == 1 else "column", objects)


def generate_near_misses(scene: Scene, rng: random.Random) -> Iterator[Scene]:
    """Yield the scene with a wrong word, color, shape, count or order."""
    if scene.word:
        yield from (replace(scene, word=word) for word in WORDS if word != scene.word)
        return
    target = color, shape = rng.choice(scene.objects)
    colors, shapes = zip(*scene.objects, strict=True)
    other_color = rng.choice([value for value in COLORS if value not in colors])
    other_shape = rng.choice([value for value in SHAPES if value not in shapes])
    for substitute in ((other_color, shape), (color, other_shape)):
        yield replace(
            scene, objects=tuple(substitute if pair == target else pair for pair in scene.objects)
        )
    if scene.layout == "row":
        yield Scene("single", (target,))
    elif scene.layout == "column":
        yield replace(scene, objects=scene.objects[::-1])


def get_true_answer(question: str, scene: Scene) -> bool | None:
    """Return None if the question presupposes an object that the scene lacks."""
    if word := _WORD.search(question):
        return word[0] == scene.word
    colors, shapes = _COLOR.findall(question), _SHAPE.findall(question)
    if " above " in question:
        return tuple(zip(colors, shapes, strict=True)) == scene.objects
    objects = [pair for pair in scene.objects if not shapes or pair[1] == shapes[0]]
    if not objects and re.match(rf"(Is|Are) the ({_SHAPE.pattern})", question):
        return None
    count = sum(not colors or color == colors[0] for color, _ in objects)
    return count == 2 if " two " in question else count > 0


def main(job_path: Path, seed: int) -> None:
    job, _ = load_job(job_path)
    rng = random.Random(seed)
    cases, labels = [], []
    for prompt in load_suite(job.suite[0].suite).prompts:
        target = parse_scene(prompt.texts["short"])
        questions = [question.text for question in prompt.questions]
        for scene in [*[target] * MATCHES_PER_PROMPT, *generate_near_misses(target, rng)]:
            offset = rng.randint(-5, 5), rng.randint(-5, 5)
            image = render_scene(scene, offset, rng.randint(70, 90))
            cases.append((encode_image(image), create_input(*questions)))
            labels.append((scene, "matching images" if scene == target else "near misses"))

    start_time = time.process_time()
    results = run_evaluator(create_judge_spec(job.judge), *cases)
    cpu_seconds = time.process_time() - start_time
    outcomes = defaultdict(list)
    for (_, item), (scene, group), result in zip(cases, labels, results, strict=True):
        for question, answer in zip(item.questions, result.answers, strict=True):
            if (expected := get_true_answer(question, scene)) is None:
                continue
            for key in ("all", group, f"expecting {'yes' if expected else 'no'}"):
                outcomes[key].append(answer == expected)
            if answer != expected:
                print(f"incorrect: {question!r} about {scene.caption}: {answer}")
    for key, values in sorted(outcomes.items()):
        print(f"{key}: {sum(values)} of {len(values)} correct ({sum(values) / len(values):.1%})")
    print(f"{len(cases)} images in {cpu_seconds:.0f} s of CPU time, loading included")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    default_job = Path(tiif_ray.demo.__file__).with_name("job.yaml")
    parser.add_argument("job", nargs="?", type=Path, default=default_job)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    main(arguments.job, arguments.seed)
