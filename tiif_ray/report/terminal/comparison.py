"""Format the documents of `compare` and `agree` for a terminal."""

from collections.abc import Iterator

from tiif_ray.interop.official.suite import UNKNOWN
from tiif_ray.metrics.serialization import Document
from tiif_ray.metrics.significance import iterate_tests
from tiif_ray.metrics.suite_results import NO_JUDGE
from tiif_ray.report.terminal.formatting import (
    NONE,
    format_p_value,
    format_percent,
    format_table,
    format_test,
    wrap_paragraph,
)
from tiif_ray.report.terminal.scores import format_heading, format_model_notes

MAX_PRINTED_PROMPTS = 5
MAX_TEXT_LENGTH = 200


def format_comparison(document: Document) -> Iterator[str]:
    yield wrap_paragraph(format_heading(document))
    yield from (wrap_paragraph(document["a"], "A: "), wrap_paragraph(document["b"], "B: "), "")
    if document["judge"] != NO_JUDGE:
        yield from _format_verdict_tests(document)
    if rows := [
        _format_scorer_test(name, test) for name, test in document["scorers"].items() if test
    ]:
        yield from format_table(["scorer", "B minus A (95%)", "unadjusted p"], rows)
    yield from _format_changed_prompts(document)
    if notes := [*document["notes"], *format_model_notes(document)]:
        yield from (wrap_paragraph(note, "- ") for note in notes)


def _format_scorer_test(name: str, test: Document) -> list[str]:
    difference = f"{test['difference']:+.3f}"
    if test["p"] is None:
        return [name, difference, NONE]
    interval = "({:+.3f} to {:+.3f})".format(*test["interval"])
    return [name, f"{difference} {interval}", format_p_value(test["p"])]


def _format_verdict_tests(document: Document) -> Iterator[str]:
    models = [document["models"][document[side]] for side in "ab"]
    yield from (wrap_paragraph(_format_conclusion(document)), "")
    rows = [
        [
            f"{scope} {length}",
            *(format_percent(_get_score(model, scope, length)) for model in models),
            *format_test(test),
        ]
        for scope, length, test in iterate_tests(document)
    ]
    yield from format_table(["", "A", "B", "B minus A (95%)", "p ", "detect-\nable"], rows)
    yield wrap_paragraph(
        "* significant. The first row is the primary test; the other p-values are adjusted "
        "together (Holm), and intervals are not. detectable: the smallest difference found with "
        "80% power."
    )
    yield ""


def _format_changed_prompts(document: Document) -> Iterator[str]:
    for direction, flip_key, label in (("worse", "lost", "behind"), ("better", "gained", "ahead")):
        if cells := document["changed"][direction][:MAX_PRINTED_PROMPTS]:
            yield f"Where B is most {label}:"
        for cell in cells:
            change = f"{format_percent(cell['a'])} to {format_percent(cell['b'])}"
            text = "" if cell["prompt"] == UNKNOWN else f": {_truncate_text(cell['prompt'])}"
            name = f"{cell['type']}/{cell['length']}/{cell['index']}"
            yield wrap_paragraph(f"{name}, {change}{text}", "- ")
            if cell[flip_key]:
                yield wrap_paragraph(_truncate_text(" ".join(cell[flip_key])), f"  {flip_key}: ")
        if cells:
            yield ""


def _get_score(model: Document, scope: str, length: str) -> float | None:
    if (scope, length) == ("overall", "mean"):
        return model["mean"]["score"]
    return (model["overall"] if scope == "overall" else model["dimensions"][scope])[length]


def _format_conclusion(document: Document) -> str:
    test = document["mean"]
    if test is None:
        overall = "The overall difference is undefined: verdicts are missing."
    elif test["significant"]:
        direction = "better" if test["difference"] > 0 else "worse"
        overall = f"B is {direction} overall, by {format_percent(abs(test['difference']))} points."
    else:
        overall = (
            "A and B do not differ significantly overall. Differences under "
            f"{format_percent(test['detectable_difference'])} points may go undetected."
        )
    regressions = ", ".join(
        f"{row['scope']} ({row['length']})"
        for row in document["regressions"]
        if row["length"] != "mean"
    )
    return overall + (f" B is significantly worse at: {regressions}." if regressions else "")


def _truncate_text(text: str) -> str:
    return text if len(text) <= MAX_TEXT_LENGTH else f"{text[: MAX_TEXT_LENGTH - 3]}..."


def _format_coefficient(value: float | None) -> str:
    return NONE if value is None else f"{value:.2f}"


def format_agreement(document: Document) -> Iterator[str]:
    yield wrap_paragraph(f"{document['suite']}. Rates and scores in percent.")
    yield from (wrap_paragraph(document["a"], "A: "), wrap_paragraph(document["b"], "B: "), "")
    rows = [
        [
            name,
            f"{row['verdicts']:,}",
            format_percent(row["agreement"]),
            _format_coefficient(row["kappa"]),
            *map(format_percent, row["yes"].values()),
        ]
        for name, row in [("all", document), *document["dimensions"].items()]
    ]
    header = ["", "verdicts", "agreement"]
    yield from format_table([*header, "kappa", "A says yes", "B says yes"], rows)
    rows = [
        [name, f"{row['verdicts']:,}", *(format_percent(row[k]) for k in ("agreement", "a", "b"))]
        for name, row in sorted(document["models"].items(), key=lambda pair: -pair[1]["a"])
    ]
    yield from format_table([*header, "score by A", "score by B"], rows)
    yield f"Rank correlation of the models (Spearman): {_format_coefficient(document['spearman'])}"
    if document["disputed"]:
        yield from ("", "Most disputed questions:")
    for row in document["disputed"]:
        yield wrap_paragraph(
            f"{row['type']}/{row['index']}: {_truncate_text(row['question'])} Of {row['verdicts']} "
            f"images, only A said yes to {row['only_a_yes']}, only B to {row['only_b_yes']}.",
            "- ",
        )
    if count := document["other_images"]:
        yield from ("", f"Excluded: {count:,} items for which A and B saw different images.")
