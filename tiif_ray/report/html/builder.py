"""Build report.html: one file that embeds its data, thumbnails and scripts."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from importlib.resources import files
from typing import Any

import orjson
from jinja2 import Environment

from tiif_ray import __version__
from tiif_ray.config.yaml_writer import dump_yaml
from tiif_ray.errors import InputError
from tiif_ray.metrics.suite_results import NO_JUDGE
from tiif_ray.metrics.suite_scorer import SuiteScorer
from tiif_ray.report.html.gallery import Gallery
from tiif_ray.report.html.selection import ModelSelection, match_names, select_models
from tiif_ray.results import Results
from tiif_ray.utils.filesystem import write_file
from tiif_ray.utils.paths import resolve_path
from tiif_ray.utils.redaction import redact_secrets, register_secrets
from tiif_ray.utils.suggestions import format_suggestion
from tiif_ray.utils.text_io import translate_write_errors

_WEB_DIRECTORY = files("tiif_ray.report.html") / "web"
_LIBRARY_SCRIPTS = ("state", "dom", "format", "charts")
_REPORT_SCRIPTS = (
    "tables", "data", "ranking", "training", "breakdown", "examples", "gallery", "timeline",
    "provenance", "main",
)  # fmt: skip
_UNUSED_MODEL_KEYS = ("soft", "tokens", "missing", "verdicts", "truncated")
_FREE_TEXT_KEYS = ("axes", "caveats", "failure", "headline", "judge", "notes", "others", "scorers")


def build_report(results: Results, output_directory: str | None, first: Sequence[str] = ()) -> str:
    """Return the page. Links to full images are relative to `output_directory`.

    The page's size is bounded, so a large sweep has examples for only some of its models. Models
    that match a glob in `first` have priority.
    """
    scorers = dict(results.suite_scorers)
    confirmation_indices = {}
    for name, scorer in results.suite_scorers.items():
        # A run directory of an earlier release may hold secrets, in its job and in error messages.
        register_secrets(scorer.results.provenance.get("job"))
        if confirmation := scorer.results.confirmation:
            confirmation_indices[name] = len(scorers)
            scorers[f"{name}, confirmation"] = SuiteScorer(
                confirmation, allow_partial=results.allow_partial
            )
    budget_fraction = 1 / max(len(scorers), 1)
    suites = []
    blocks: dict[str, str] = {}
    for suite_index, (name, scorer) in enumerate(scorers.items()):
        selection = select_models(scorer.document, first, budget_fraction)
        gallery = Gallery(scorer, selection, output_directory, budget_fraction)
        identity = {"name": name, "confirmation_index": confirmation_indices.get(name)}
        suites.append(identity | _serialize_scores(scorer, selection) | gallery.manifest)
        blocks |= {f"block-{suite_index}-{key}": block for key, block in gallery.blocks.items()}
    data = {"suites": suites, "comparison": _serialize_comparison(results, suites)}
    return render_page(
        "page.html",
        _REPORT_SCRIPTS,
        title=", ".join(results.suite_scorers),
        data=_escape_json_for_html(data),
        blocks=blocks,
    )


def save_report(results: Results, location: str, *, first: Sequence[str] = ()) -> str:
    """Write the page to a path or an s3:// URI, and return the resolved location."""
    names = [model.name for suite in results.suites for model in suite.models]
    for pattern in first:
        if not match_names(names, [pattern]):
            suggestion = format_suggestion(pattern, names[:50])
            raise InputError(f"--model: no model matches {pattern!r}. {suggestion}")
    location = resolve_path(location)
    page = build_report(results, location.rpartition("/")[0] or "/", first)
    with translate_write_errors(location):
        write_file(location, page.encode())
    return location


def render_page(template_name: str, script_names: Sequence[str], **variables: Any) -> str:
    """Render a template of `web/` with the stylesheet, the scripts and Plotly inlined."""

    def read_asset(name: str) -> str:
        return (_WEB_DIRECTORY / name).read_text("utf-8")

    script = "\n".join(read_asset(f"{name}.js") for name in (*_LIBRARY_SCRIPTS, *script_names))
    plotly = (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")
    template = Environment(autoescape=True, trim_blocks=True).from_string(read_asset(template_name))
    return template.render(
        version=__version__,
        style=read_asset("page.css"),
        scripts=f'<script>(() => {{"use strict";\n{script}}})();</script><script>{plotly}</script>',
        **variables,
    )


def _serialize_scores(scorer: SuiteScorer, selection: ModelSelection) -> dict[str, Any]:
    scores, suite = _redact_free_text(scorer.document), scorer.results
    details = {model.name: model.details for model in suite.models}
    models = []
    for name in selection.indices:
        model = {k: v for k, v in scores["models"][name].items() if k not in _UNUSED_MODEL_KEYS}
        models.append(
            {"name": name, **_redact_free_text(model), "details": _format_yaml(details[name])}
        )
    if len(models) < len(details):
        scores["notes"].append(
            f"This page shows the best {len(models):,} of the {len(details):,} models. "
            "`tiif-ray score` lists them all."
        )
    incomplete_count = sum(
        not (model["complete"] or model["dropped"] or model["unranked"] or model["published"])
        for model in scores["models"].values()
    )
    provenance = dict(suite.provenance)
    return scores | {
        "models": _round_floats(models),
        "ranking": _round_floats([r for r in scores["ranking"] if r["model"] in selection.indices]),
        "judge": None if suite.judge == NO_JUDGE else scores["judge"],
        "confirmation": None,  # It is a suite of its own on the page.
        "model_count": len(details),
        "incomplete_count": 0 if scores["complete"] else incomplete_count,
        "prompt_count": len(suite.items.suite.prompts),
        "seed": suite.items.seed,
        "source": _format_yaml(suite.items.suite.meta),
        "provenance": provenance | {k: _format_yaml(provenance.get(k)) for k in ("job", "judge")},
    }


def _serialize_comparison(
    results: Results, suites: Sequence[Mapping[str, Any]]
) -> dict[str, Any] | None:
    if not (comparison := results.scores.get("comparison")):
        return None
    names = {model["name"] for suite in suites for model in suite["models"]}
    return {**comparison, "ranks": [row for row in comparison["ranks"].items() if row[0] in names]}


def _redact_free_text(scores: Mapping[str, Any]) -> dict[str, Any]:
    """Other keys are skipped: a prompt type named `password` would have its values redacted."""
    return {**scores, **redact_secrets({k: scores[k] for k in _FREE_TEXT_KEYS if k in scores})}


def _format_yaml(mapping: Mapping[str, Any] | None) -> str:
    entries = redact_secrets(orjson.loads(_dump_json(mapping or {}))).items()
    return "".join(_format_yaml_entry(key, orjson.dumps(value)) for key, value in entries)


@lru_cache(maxsize=64)
def _format_yaml_entry(key: str, value_json: bytes) -> str:
    """Cached, because the YAML writer is slow and a sweep's checkpoints share most entries."""
    return dump_yaml({key: orjson.loads(value_json)})


def _round_floats(value: Any) -> Any:
    """Six significant digits are more than the page shows, and halve its size."""
    if isinstance(value, float):
        return float(f"{value:.6g}")
    if isinstance(value, dict):
        return {key: item if key == "axes" else _round_floats(item) for key, item in value.items()}
    return [_round_floats(item) for item in value] if isinstance(value, (list, tuple)) else value


def _dump_json(value: Any) -> bytes:
    def convert_unknown(item: Any) -> Any:
        return dict(item) if isinstance(item, Mapping) else str(item)

    options = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
    return orjson.dumps(value, convert_unknown, options)


def _escape_json_for_html(value: Any) -> str:
    """Return JSON that cannot close, or comment out, the script element that contains it."""
    return _dump_json(value).decode().replace("<", "\\u003c")
