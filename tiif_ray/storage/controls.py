"""Sanity checks: control images with known content test a judge and an OCR engine."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import pyarrow.compute as pc

from tiif_ray.errors import FatalError
from tiif_ray.metrics.suite_results import SanityCheckResults
from tiif_ray.storage import cache_keys
from tiif_ray.storage.cache_keys import StageInfo
from tiif_ray.storage.record_index import resolve_records, take_rows
from tiif_ray.storage.segments import Records
from tiif_ray.suites.items import Items
from tiif_ray.suites.suite import Prompt, Question, Suite
from tiif_ray.utils.hashing import compute_digest

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)

FLOOR_QUESTIONS = 40
_QUESTIONS_PER_ITEM = 10
_CONTROL_WORD = "GARDEN"
_NEGATION = re.compile(
    r"\b(no|not|none|without|absent|absence|lack\w*|free of|empty|devoid)\b|n't", re.I
)
_DRAWING_QUESTIONS = ("Is there a circle in the image?", "Is there anything red in the image?")


def create_control_items(suite: Suite) -> Items:
    """Return a fixed sample of the suite's questions on a blank image, a drawing and a word.

    The sample excludes negations, which a blank image satisfies. The texts `blank`, `drawing` and
    `word` are hashed into cache keys.
    """
    candidates = {
        question.text
        for prompt in suite.prompts
        if "negation" not in prompt.type
        for question in prompt.questions
        if question.expected and not _NEGATION.search(question.text)
    }
    sample = tuple(map(Question, sorted(candidates, key=compute_digest)[:FLOOR_QUESTIONS]))
    blanks = (
        Prompt("blank", index, {"control": "blank"}, sample[start : start + _QUESTIONS_PER_ITEM])
        for index, start in enumerate(range(0, len(sample), _QUESTIONS_PER_ITEM))
    )
    drawing = Prompt("drawing", 0, {"control": "drawing"}, tuple(map(Question, _DRAWING_QUESTIONS)))
    word = Prompt("word", 0, {"control": "word"}, (), (_CONTROL_WORD,))
    return Items(Suite("controls", (*blanks, drawing, word)))


def render_control_image(control_type: str) -> Image:
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", (512, 512), "white")
    draw = ImageDraw.Draw(image)
    if control_type == "drawing":
        draw.ellipse((106, 106, 406, 406), fill="red")
    elif control_type == "word":
        font = ImageFont.load_default(80)
        draw.text((256, 256), _CONTROL_WORD, fill="black", font=font, anchor="mm")
    return image


def get_served_model_id(records: Records, judge: StageInfo) -> str | None:
    """Return the first model ID that the judge's server reported. No other ID's verdicts count."""
    verdicts = records["verdicts"]
    model_ids = verdicts["served"].filter(pc.equal(verdicts["by"], judge.key)).drop_null()
    return model_ids[0].as_py() if len(model_ids) else None


def summarize_control_results(
    items: Items,
    answers: Sequence[Sequence[bool] | None] = (),
    lines: Sequence[Sequence[str] | None] = (),
) -> SanityCheckResults:
    """`answers` and `lines` have one value for each control item, or are empty."""

    def select[T](values: Sequence[T | None], control_type: str) -> list[T]:
        pairs = zip(items.rows, values, strict=False)
        return [v for item, v in pairs if item.prompt.type == control_type and v is not None]

    blank = [answer for item_answers in select(answers, "blank") for answer in item_answers]
    drawing, word = select(answers, "drawing"), select(lines, "word")
    return SanityCheckResults(
        blank_image_yes_rate=sum(blank) / len(blank) if blank else None,
        judge_passed=any(drawing[0]) if drawing else None,
        ocr_passed=_CONTROL_WORD in "".join(word[0]).upper() if word else None,
    )


def evaluate_sanity_checks(
    records: Records, suite: Suite, judge: StageInfo | None, ocr: StageInfo | None
) -> SanityCheckResults:
    items = create_control_items(suite)

    def read_column(stage: StageInfo | None, column: str) -> list:
        if stage is None:
            return []
        request_keys = cache_keys.compute_request_keys(items)
        input_keys = cache_keys.compute_input_keys(items, stage)
        rows = resolve_records(records, request_keys, stage, input_keys).result_rows
        return take_rows(records[stage.table][column], rows).to_pylist()

    return summarize_control_results(
        items, read_column(judge, "answers"), read_column(ocr, "lines")
    )


def validate_control_results(
    results: SanityCheckResults, label: str, max_floor: float, invalid_replies: Sequence[str]
) -> None:
    """Raise FatalError if the judge's scores would be meaningless, and log lesser problems.

    `invalid_replies` holds the messages of the control items that raised InvalidReplyError.
    """
    # A sound judge may decline to discuss a blank image, so one verdict on any control suffices.
    if invalid_replies and results.blank_image_yes_rate is None and results.judge_passed is None:
        raise FatalError(
            f"judge {label} gave no verdict on any control image: {invalid_replies[0]}. Use a "
            "model that answers yes or no directly. A thinking model needs its thinking disabled, "
            "or judge.protocol: official."
        )
    if results.blank_image_yes_rate is not None and results.blank_image_yes_rate > max_floor:
        raise FatalError(
            f"judge {label} says yes to {results.blank_image_yes_rate:.0%} of questions about "
            "a blank image "
            f"(max_floor={max_floor:g}), so its scores would be meaningless. Use another judge, or "
            "raise judge.max_floor."
        )
    if results.judge_passed is False:
        log.warning("judge %s said no to every question about a red circle.", label)
    if results.ocr_passed is False:
        log.warning("OCR engine %s did not recognise the control word.", label)


def validate_sanity_checks(
    records: Records,
    suite: Suite,
    stage: StageInfo,
    max_floor: float,
    invalid_replies: Sequence[str],
) -> None:
    """Apply `validate_control_results` to the stored results of one judge or OCR stage."""
    judge, ocr = (stage, None) if stage.table == "verdicts" else (None, stage)
    results = evaluate_sanity_checks(records, suite, judge, ocr)
    validate_control_results(results, stage.label, max_floor, invalid_replies)
