"""Print a scores document: the headline, the ranking, the breakdowns and the caveats."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from tiif_ray.metrics.caveats import format_truncated_list
from tiif_ray.metrics.serialization import Document
from tiif_ray.metrics.suite_results import NO_JUDGE
from tiif_ray.report.terminal.formatting import (
    NONE,
    format_percent,
    format_percent_interval,
    format_table,
    format_test,
    strip_control_characters,
    wrap_paragraph,
)
from tiif_ray.results import Results

_ABBREVIATIONS = {"attribute": "attr", "relation": "rel", "reasoning": "reas", "designer": "des"}
_MAX_HEADER_WIDTH = 54
_MARKERS = ("partial", "rewritten", "dropped", "corrected", "unranked")
_TEST_HEADER = ("overall (95%)", "p ", "detectable")


def print_scores(results: Results) -> None:
    lines = [line for document in results.documents for line in _format_suite(document)]
    if "comparison" in results.scores:
        lines += _format_suite_comparison(results.scores["comparison"])
    print("\n".join(lines).rstrip())


def sort_models_by_rank(document: Document) -> dict[str, Document]:
    """Return the models by rank, then those without one, keyed by name and markers."""
    models = document["models"]
    names = dict.fromkeys([*(row["model"] for row in document["ranking"]), *models])
    return {name + format_markers(models[name]): models[name] for name in names}


def format_markers(model: Document) -> str:
    markers = [marker for marker in _MARKERS if model[marker]]
    return f" ({', '.join(markers)})" if markers else ""


def format_heading(document: Document) -> str:
    if document["judge"] == NO_JUDGE:
        return f"{document['suite']}, without a judge."
    return f"{document['suite']}, judged by {document['judge']}. Scores in percent."


def format_caveats(document: Document) -> Iterator[str]:
    """Yield the sentences that belong under any table of `document`."""
    yield from document["notes"]
    yield from format_model_notes(document)
    if not document["models"]:
        yield "No model has been evaluated yet."
    elif not document["complete"] and not document["allow_partial"]:
        yield "Scores with missing results are omitted; --allow-partial averages the existing ones."


def format_model_notes(document: Document) -> Iterator[str]:
    """Yield each distinct caveat once, after the names of the models that have it."""
    names_by_caveat = defaultdict(list)
    for name, model in document["models"].items():
        for caveat in model["caveats"]:
            names_by_caveat[caveat].append(name)
    for caveat, names in names_by_caveat.items():
        yield f"{format_truncated_list(names, limit=6)}: {caveat}"


def _format_suite(document: Document) -> Iterator[str]:
    models = sort_models_by_rank(document)
    yield from (wrap_paragraph(format_heading(document)), "")
    if confirmation := document["confirmation"]:
        for paragraph in document["headline"]:
            yield from (wrap_paragraph(paragraph), "")
        finalists = sort_models_by_rank(confirmation)
        yield from _format_ranking(confirmation, finalists, "confirmation")
        yield from _format_baseline_tests(confirmation, finalists)
    elif document["headline"]:
        yield from (wrap_paragraph(" ".join(document["headline"])), "")
    has_verdicts = any(m["verdicts"]["count"] or m["refusals"] for m in models.values())
    if has_verdicts and document["judge"] != NO_JUDGE:
        yield from _format_ranking(document, models, "selection" if confirmation else "")
        yield from _format_breakdown("dimensions", document, models)
        yield from _format_breakdown("skills", document, models)
        yield from _format_baseline_tests(document, models)
        yield from _format_axis_effects(document)
        yield from _format_leaderboard_tests(models)
    yield from _format_auxiliary_metrics(document, models)
    yield from (wrap_paragraph(note, "- ") for note in format_caveats(document))
    for other in document["others"]:
        description = "{suite}, judge {judge}, seed {seed}, {samples} per prompt".format_map(other)
        yield wrap_paragraph(f"Also in this directory: {description}:", "- ")
        yield f"  {strip_control_characters(other['command'])}"  # Unwrapped, to be copied.
    if confirmation:
        notes = [note for note in confirmation["notes"] if note not in document["notes"]]
        for note in [*notes, *format_model_notes(confirmation)]:
            yield wrap_paragraph(f"Confirmation: {note}", "- ")
    yield ""


def _format_ranking(
    document: Document, models: Mapping[str, Document], title: str
) -> Iterator[str]:
    lengths, ranking = document["lengths"], document["ranking"]
    has_ties = sum(row["tied_with_best"] for row in ranking) > 1
    ranks = [
        f"{row['rank']}{'~' if has_ties and row['tied_with_best'] else ' '}" for row in ranking
    ]
    ranks += [""] * (len(models) - len(ranking))
    rank_width = len(str(len(ranking))) + 1
    means = [*ranking, *(model["mean"] for model in list(models.values())[len(ranking) :])]
    columns = {
        title: [f"{rank:>{rank_width}} {name}" for rank, name in zip(ranks, models, strict=True)],
        "overall (95%)": [format_percent_interval(row["score"], row["interval"]) for row in means],
    }
    for length in lengths if len(lengths) > 1 else ():
        columns[length] = [format_percent(model["overall"][length]) for model in models.values()]
    legend = ["~ tied with the best."] if has_ties else []
    if len(ranking) > 1:
        legend.append("The first interval allows for its selection.")
    for heading, description, format_cell in (
        ("cut", f"{lengths[-1]} prompts truncated by a text encoder", _format_truncation_count),
        ("gap", "short minus long, * where significant", _format_length_gap),
        ("soft", "the mean probability of the correct answer", _format_soft_score),
    ):
        is_redundant = heading == "soft" and document["rule"] == "vqascore"
        if any(cells := [format_cell(model) for model in models.values()]) and not is_redundant:
            columns[heading] = [text or NONE for text in cells]
            legend.append(f"{heading}: {description}.")
    yield from format_table(list(columns), list(zip(*columns.values(), strict=True)))
    if legend:
        yield from (wrap_paragraph(" ".join(legend)), "")


def _format_truncation_count(model: Document) -> str | None:
    *_, count = model["truncated"]["prompts"].values()
    return str(count) if count else None


def _format_length_gap(model: Document) -> str | None:
    gap = model["length_gap"]
    return gap and format_percent(gap["difference"], "+") + ("*" if gap["significant"] else " ")


def _format_soft_score(model: Document) -> str | None:
    values = model["soft"] and model["soft"]["overall"].values()
    return format_percent(sum(values) / len(values)) if values and None not in values else None


def _format_breakdown(
    level: str, document: Document, models: Mapping[str, Document]
) -> Iterator[str]:
    names = list(next(iter(models.values())).get(level, ()))
    if not names or (level == "dimensions" and len(names) == 1):  # One dimension equals overall.
        return
    word_lists = [name.split("+") for name in names]
    is_wide = sum(max(map(len, words)) + 1 for words in word_lists) > _MAX_HEADER_WIDTH
    abbreviations = {
        word: abbreviation
        for word, abbreviation in _ABBREVIATIONS.items()
        if is_wide and any(word in words for words in word_lists)
    }
    header = [
        "+\n".join(abbreviations.get(word, word) for word in words).replace(" ", "\n")
        for words in word_lists
    ]
    for length in document["lengths"]:
        rows = [
            [name, *(format_percent(scores[length]) for scores in model[level].values())]
            for name, model in models.items()
        ]
        title = f"skills, {length}" if level == "skills" else f"{length} prompts"
        yield from format_table([title, *header], rows)
    if legend := [f"{abbreviation}: {word}" for word, abbreviation in abbreviations.items()]:
        yield from (wrap_paragraph(", ".join(legend) + "."), "")


def _format_tests(title: str, tests: Mapping[str, Document], note: str = "") -> Iterator[str]:
    if tests:
        rows = [[label, *format_test(test)] for label, test in tests.items()]
        yield from format_table([title, *_TEST_HEADER], rows)
        legend = "* significant; p is adjusted for all comparisons of its kind. detectable: the "
        yield from (wrap_paragraph(f"{legend}smallest difference found with 80% power.{note}"), "")


def _format_baseline_tests(document: Document, models: Mapping[str, Document]) -> Iterator[str]:
    tests = {name: (model["versus_baseline"] or {}).get("mean") for name, model in models.items()}
    is_grid = len(document["baseline_models"]) > 1
    yield from _format_tests(
        f"minus {document['baseline']}",
        {name: test for name, test in tests.items() if test},
        " Each model is paired with the baseline's same grid point." if is_grid else "",
    )


def _format_axis_effects(document: Document) -> Iterator[str]:
    label = "{entry}: {axis} {value} minus {reference}"
    effects = {label.format_map(effect): effect for effect in document["axis_effects"]}
    yield from _format_tests("axis effect", effects)


def _format_leaderboard_tests(models: Mapping[str, Document]) -> Iterator[str]:
    """Show the tests of the best unpublished model. The JSON document has those of all."""
    if name := next((name for name, model in models.items() if model["versus_published"]), None):
        tests = models[name]["versus_published"]
        yield from _format_tests(
            f"{name} minus", dict(sorted(tests.items(), key=lambda pair: pair[1]["difference"]))
        )


def _format_auxiliary_metrics(document: Document, models: Mapping[str, Document]) -> Iterator[str]:
    metrics_by_model = {
        name: {"GNED": model["ocr"]["gned"], "recall": model["ocr"]["recall"], **model["scorers"]}
        for name, model in models.items()
    }
    columns = {
        (metric, length): None
        for metrics in metrics_by_model.values()
        for metric, values in metrics.items()
        for length, value in values.items()
        if value is not None
    }
    if not columns:
        return
    rows = []
    for name, metrics in metrics_by_model.items():
        values = [metrics.get(metric, {}).get(length) for metric, length in columns]
        if any(value is not None for value in values):
            rows.append([name, *(NONE if value is None else f"{value:.3f}" for value in values)])
    title = "" if document["judge"] == NO_JUDGE else "not in percent"
    yield from format_table([title, *(f"{metric}\n{length}" for metric, length in columns)], rows)
    legend = [f"{name}: {label}." for name, label in document["scorers"].items() if label != name]
    if any(metric == "GNED" for metric, _ in columns):
        legend += [f"GNED (lower is better) and recall: {document['ocr']}.", document["ocr_note"]]
    if legend:
        yield from (wrap_paragraph(" ".join(filter(None, legend))), "")


def _format_suite_comparison(comparison: Document) -> Iterator[str]:
    if not comparison["ranks"]:
        return
    labels = {suite: f"({number})" for number, suite in enumerate(comparison["separated"], 1)}
    rows = [
        [model, *(str(ranks.get(suite, NONE)) for suite in labels)]
        for model, ranks in comparison["ranks"].items()
    ]
    yield from format_table(["rank on each suite", *labels.values()], rows)
    for suite, row in comparison["separated"].items():
        text = f"{suite} separates {row['separated']} of {row['pairs']} pairs of models."
        yield wrap_paragraph(text, f"{labels[suite]} ")
    for row in comparison["correlations"]:
        if row["spearman"] is not None:
            pair = " and ".join(labels[suite] for suite in row["suites"])
            yield f"Rank correlation of {pair}: {row['spearman']:.2f}"
