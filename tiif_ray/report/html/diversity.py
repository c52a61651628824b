"""The output of `suite stats`: a terminal table, and an HTML page with plots."""

from collections.abc import Iterator, Mapping
from typing import Any

from tiif_ray.report.html.builder import render_page
from tiif_ray.report.terminal.formatting import format_percent, format_table, wrap_paragraph

_HEADER = (
    "suite", "prompts", "unique\n%", "words\nmedian", "words\n10 to 90%", "over 77\ntokens %",
    "questions", "expect\nyes %",
)  # fmt: skip


def format_diversity_table(stats: Mapping[str, Any]) -> Iterator[str]:
    yield from format_table(_HEADER, _format_rows(stats))
    yield wrap_paragraph(_describe_method(stats))
    for name, suite in stats["suites"].items():
        yield ""
        yield wrap_paragraph(f"Closest in {name}:")
        for pair in suite["closest"][:3]:
            yield wrap_paragraph(pair["prompts"][0][:200], f"  {pair['cosine']:.3f}  ")
            yield wrap_paragraph(pair["prompts"][1][:200], " " * 9)


def build_diversity_page(stats: Mapping[str, Any], projection: Mapping[str, Any]) -> str:
    """Return a self-contained HTML page."""
    return render_page(
        "diversity.html",
        ["diversity"],
        head=_HEADER,
        rows=_format_rows(stats),
        method=_describe_method(stats),
        suites=stats["suites"],
        data=[
            (name, s["words"]["counts"], projection.get(name))
            for name, s in stats["suites"].items()
        ],
    )


def _format_rows(stats: Mapping[str, Any]) -> list[list[str]]:
    return [
        [
            name,
            f"{suite['prompts']:,}",
            format_percent(suite["unique"]),
            "{median:.0f}".format(**suite["words"]),
            "{p10:.0f} to {p90:.0f}".format(**suite["words"]),
            format_percent(suite["beyond_77_tokens"]),
            f"{suite['questions']:,}",
            format_percent(suite["yes"]),
        ]
        for name, suite in stats["suites"].items()
    ]


def _describe_method(stats: Mapping[str, Any]) -> str:
    return (
        "The {length} prompts, encoded and tokenised by {encoder}. A prompt is unique if no other "
        "in its suite has a cosine above {similarity} with it."
    ).format(**stats)
