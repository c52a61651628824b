"""Measure how often the two judge protocols agree, on rendered shapes with known answers.

    python -m scripts.compare_protocols HuggingFaceTB/SmolVLM-256M-Instruct [eval_with_vlm.py]

Without upstream's script, the tests' short substitute templates are used.
"""

import itertools
import operator
import sys
import tempfile
from pathlib import Path

from tests.support.images import (
    SMOLVLM,
    create_input,
    create_judge,
    render_shape,
    run_evaluator,
    write_templates,
)
from tiif_ray.records import JudgeResult

COLORS = ("red", "blue", "green", "yellow")
SHAPES = ("circle", "square", "triangle")


def get_answers(cases: list, **config: str) -> list[bool | None]:
    spec = create_judge(**SMOLVLM | config, backend="transformers", dtype="bfloat16")
    inputs = [
        (image, create_input(*questions, seed=10 * index))
        for index, (image, questions) in enumerate(cases)
    ]
    answers: list[bool | None] = []
    for (_, questions), result in zip(cases, run_evaluator(spec, *inputs), strict=True):
        answers += result.answers if isinstance(result, JudgeResult) else [None] * len(questions)
    return answers


def main(model: str, templates: str) -> None:
    paired_cases, expected = [], []
    for index, (color, shape) in enumerate(itertools.product(COLORS, SHAPES)):
        colors = [color, COLORS[COLORS.index(color) - 1]][:: 1 if index % 2 else -1]
        questions = [f"Is there a {candidate} {shape}?" for candidate in colors]
        paired_cases.append((render_shape(color, shape), questions))
        expected += [candidate == color for candidate in colors]
    single_cases = [(image, [text]) for image, questions in paired_cases for text in questions]

    official = {"model": model, "protocol": "official", "templates": templates}
    reference = get_answers(paired_cases, model=model)
    for name, answers in (
        ("per-question", reference),
        ("official, one question", get_answers(single_cases, **official)),
        ("official, two questions", get_answers(paired_cases, **official)),
    ):
        print(
            f"{name}: {len(answers) - answers.count(None)} of {len(expected)} parsed, "
            f"{sum(map(operator.eq, answers, expected))} correct, "
            f"{sum(map(operator.eq, answers, reference))} equal to per-question"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else write_templates(Path(directory)))
