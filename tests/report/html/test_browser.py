"""The page's content, in headless Chromium."""

import tarfile
from dataclasses import replace

import pytest

from tests.support.report_page import (
    expect,
    get_cell,
    get_example_scores,
    get_row_names,
    get_table,
    get_traces,
)
from tests.support.report_sweeps import (
    MISSING,
    SUITE,
    create_checkpoint,
    create_sweep,
    create_training_run,
)
from tiif_ray.config.yaml_reader import read_yaml
from tiif_ray.labels.corrections import apply_labels
from tiif_ray.metrics.suite_results import NO_JUDGE, ModelInfo
from tiif_ray.report.html import selection
from tiif_ray.report.html.diversity import build_diversity_page
from tiif_ray.results import Results
from tiif_ray.suites.suite import Prompt, Question, Suite


def format_percent(value, sign=""):
    return f"{100 * value:{sign}.1f}".replace("-", "−")


def test_ranking_shows_winner_with_adjusted_interval(open_report, tmp_path):
    sweep = create_training_run(tmp_path)
    page, scores = open_report(sweep), Results([sweep]).scores

    expect(page.locator("h1")).to_have_text("run/step-300 is best")
    expect(page.locator(".lead")).to_have_text(scores["headline"])
    expect(get_row_names(page, "Ranking")).to_have_text([f"run/step-{n}00" for n in (3, 2, 1)])
    winner = scores["winner"]
    expect(get_cell(page, "Ranking", "run/step-300", "Score")).to_have_text(
        "{}{}–{}".format(*map(format_percent, (winner["score"], *winner["interval"])))
    )


@pytest.mark.slow
def test_ranking_marks_best_set_caveats_and_unranked_models(open_report, tmp_path):
    def override(name, item):
        if name == "late" and str(item) == "text/long/0":
            return MISSING | {"failure": "out of memory"}
        if name == "b" and str(item) == "numeracy/short/0":
            return MISSING | {"refusal": "moderation"}
        return {"truncated": ["CLIP"]} if name == "a" and item.length == "long" else {}

    models = [(ModelInfo(name=name), 0.7) for name in ("a", "b", "late")]
    models += [(ModelInfo(name="old", unranked="other settings"), 1), (ModelInfo(name="c"), 0.1)]
    page = open_report(create_sweep(tmp_path, models, override=override))

    expect(page.locator("h1")).to_have_text("a leads, tied with 1 other model")
    expect(get_row_names(page, "Ranking")).to_have_text(["a", "b", "c", "late", "oldunranked"])
    expect(get_table(page, "Ranking").locator("tbody td:first-child")).to_have_text(
        ["1best set", "2best set", "3", "–", "–"]
    )
    for name, caveat in {"a": "CLIP", "late": "out of memory", "old": "other settings"}.items():
        expect(get_cell(page, "Ranking", name, "Caveats")).to_contain_text(caveat)
    get_cell(page, "By type", "b", "numeracy").click()
    expect(page.locator(".card").first).to_contain_text("moderation")


@pytest.mark.slow
def test_training_plots_scores_and_scorers_with_bands(open_report, tmp_path):
    sweep = create_training_run(tmp_path)
    page, models = open_report(sweep), Results([sweep]).scores["models"].values()

    band, line = get_traces(page, "attribute by step")[::2]
    assert line["x"] == [100, 200, 300]
    expected = [100 * model["dimensions"]["attribute"]["short"] for model in models]
    assert line["y"] == pytest.approx(expected, abs=1e-3)
    assert all(high >= y for high, y in zip(band["y"], line["y"], strict=False))
    assert all(low <= y for low, y in zip(band["y"][::-1], line["y"], strict=False))
    assert get_traces(page, "clipscore by step")[2]["y"] == pytest.approx([6, 16.5, 27])


@pytest.mark.slow
def test_training_shows_grid_race_axis_effects_and_paired_baseline(open_report, tmp_path):
    models = [
        (
            create_checkpoint(
                step, axes={"cfg": cfg}, dropped_after_prompt_count=4 if step == 1 else None
            ),
            p,
        )
        for step in (1, 2, 3)
        for cfg, p in ((3.5, step / 5), (7, step / 4))
    ]
    models += [(ModelInfo(name=f"base/{c}", entry="base", axes={"cfg": c}), 0.3) for c in (3.5, 7)]
    sweep = create_sweep(
        tmp_path,
        models,
        override=lambda name, item: MISSING if "step-1" in name and item.prompt.index else {},
        baseline="base",
    )
    page, scores = open_report(sweep), Results([sweep]).scores

    expect(get_row_names(page, "Settings of run")).to_have_text(["cfg 3.5", "cfg 7"])
    expect(get_row_names(page, "Race")).to_have_count(2)
    expect(get_cell(page, "Race", "run/step-1/cfg=7", "Dropped after, of 16 prompts")).to_have_text(
        "4"
    )
    effect = next(effect for effect in scores["axis_effects"] if effect["entry"] == "run")
    expect(get_cell(page, "Axis effects", "run, cfg: 7 minus 3.5", "Difference")).to_contain_text(
        format_percent(effect["difference"], "+")
    )
    name = "run/step-3/cfg=7"
    test = scores["models"][name]["versus_baseline"]["mean"]
    expect(get_cell(page, "Against the baseline", name, "Paired with")).to_have_text("base/7")
    expect(get_cell(page, "Against the baseline", name, "Detectable")).to_have_text(
        format_percent(test["detectable_difference"])
    )
    get_cell(page, "Against the baseline", name, "Difference").click()
    expect(page.get_by_role("status")).to_contain_text(f"{name} is worse than base/7")
    get_cell(page, "Settings of run", "cfg 7", "2").click()
    expect(page.locator(".card h4").first).to_contain_text("run/step-2/cfg=7")


@pytest.mark.slow
def test_confirmation_decides_headline_and_opens_its_examples(open_report, tmp_path):
    sweep = create_training_run(tmp_path)
    finalists = list(zip(sweep.models[1:], (1, 0.1), strict=True))
    confirmation = create_sweep(tmp_path, finalists, replace(SUITE, name="held-out"))
    page = open_report(replace(sweep, confirmation=confirmation))

    expect(page.locator("h1")).to_have_text("After confirmation: run/step-200 is best")
    expect(get_row_names(page, "Confirmation")).to_have_text(["run/step-200", "run/step-300"])
    expect(get_row_names(page, "Ranking").first).to_have_text("run/step-300")
    get_cell(page, "Confirmation", "run/step-200", "Score").click()
    expect(page.locator(".card h4").first).to_have_text("run/step-200: 100%")


@pytest.mark.slow
def test_leaderboard_tests_own_model_against_published(open_report, tmp_path):
    models = [(ModelInfo(name=f"published/{n}", published=True), n / 10) for n in (1, 10)]
    sweep = create_sweep(
        tmp_path, [*models, (create_checkpoint(1), 0.3), (create_checkpoint(2), 0.6)]
    )
    page, scores = open_report(sweep), Results([sweep]).scores["models"]

    expect(page.locator(".card h4").first).to_contain_text("run/step-2")
    expect(page.locator("h1")).to_have_text("run/step-2 ranks 2 of 4 on the leaderboard")
    page.get_by_label("Your model").select_option("run/step-1")
    test = scores["run/step-1"]["versus_published"]["published/10"]
    expect(get_cell(page, "Leaderboard", "published/10", "Difference")).to_contain_text(
        format_percent(test["difference"]) + "*"
    )


@pytest.mark.slow
def test_report_without_judge_shows_scorers(open_report, tmp_path):
    no_verdicts = {"answers": None, "p_yes": None}
    page = open_report(
        create_training_run(tmp_path, override=lambda *_: no_verdicts, judge=NO_JUDGE)
    )

    assert get_traces(page, "clipscore by step")[2]["y"] == pytest.approx([6, 16.5, 27])
    expect(get_table(page, "Scorers")).to_contain_text("27.000")
    expect(page.locator(".card").first).to_contain_text("clipscore: ")
    expect(page.locator(".verdicts, .notice, .heatmap")).to_have_count(0)


@pytest.mark.slow
def test_gallery_lists_cell_items_worst_first_with_verdicts(open_report, tmp_path):
    sweep = create_training_run(tmp_path)
    page = open_report(sweep)
    page.locator("#weakness").get_by_label("Prompts").select_option("Long")
    get_cell(page, "By dimension", "run/step-200", "attribute").click()

    expect(page.get_by_role("status")).to_have_text("8 images, worst first.")
    assert get_example_scores(page) == sorted(get_example_scores(page))
    outcomes = sweep.read_item_results(sweep.models[1]).to_pylist()
    rows = {str(item): (item, row) for item, row in zip(sweep.items.rows, outcomes, strict=True)}
    for card in page.locator(".card").all():
        item, row = rows[card.locator(".card-header span").inner_text()]
        assert card.locator(".prompt").text_content() == item.prompt.texts["long"]
        assert card.locator(".verdicts td").all_text_contents() == [
            text
            for question, answer in zip(item.prompt.questions, row["answers"], strict=True)
            for text in (
                question.text,
                "yes" if question.expected else "no",
                f"{'yes' if answer else 'no'} {'✓' if answer == question.expected else '✗'}",
                "0.91" if answer else "0.12",
            )
        ]

    get_table(page, "OCR").locator("button.cell").first.click()
    expect(page.get_by_role("status")).to_have_text("3 images, worst first.")
    page.get_by_label("Search prompts").fill("CHALKBOARD")
    expect(page.locator(".word:not(.matched)")).to_have_text(["Fresh", "smudge"])
    expect(page.locator(".ocr")).to_contain_text("recall 0.67")


@pytest.mark.slow
def test_gallery_sorts_regressions_first_and_marks_corrections(open_report, tmp_path):
    sweep = create_sweep(tmp_path, [(ModelInfo(name="old"), 0.8), (ModelInfo(name="new"), 1)])
    prompt = next(p for p in SUITE.prompts if (p.type, p.index) == ("real_world", 1))
    rows = [f'new,real_world,long,1,"{q.text}",{not q.expected}' for q in prompt.questions]
    (tmp_path / "labels.csv").write_text(
        "\n".join(["model,type,length,index,question,label", *rows])
    )
    page = open_report(*apply_labels([sweep], tmp_path / "labels.csv"))
    page.get_by_label("Model", exact=True).select_option("new")
    page.get_by_label("Beside").select_option("old")

    expect(get_row_names(page, "Ranking").first).to_have_text("newcorrected")
    expect(page.get_by_role("status")).to_contain_text("new is worse than old on 1 and")
    expect(page.locator(".card", has_text="Corrected")).to_contain_text("real_world/long/1")
    scores = get_example_scores(page)
    changes = [new - old for old, new in zip(scores[::2], scores[1::2], strict=True)]
    assert changes == sorted(changes)


@pytest.mark.slow
def test_provenance_shows_job_and_model_settings(open_report, tmp_path):
    sweep = create_training_run(tmp_path)
    page = open_report(replace(sweep, provenance={**sweep.provenance, "directories": ["a", "b"]}))
    section = page.locator("#provenance")

    for text in (SUITE.checksum, "torch 2.11", "2027-01-15 08:00 UTC", "2.5 GPU-hours", "a, b"):
        expect(section).to_contain_text(text)
    section.get_by_label("Settings of").select_option("run/step-100")
    expect(section).to_contain_text("digest-of-100")
    with page.expect_download() as download:
        page.get_by_text("Save as job.yaml").click()
    assert read_yaml(download.value.path()) == sweep.provenance["job"]


def test_user_text_is_never_parsed_as_markup(open_report, tmp_path):
    text = '</script><!--<script><a href="x" id="injected">{{ 7*7 }} & <b>%{x}</b>'
    prompt = Prompt("a<b>", 0, {"short": text, "long": text}, (Question(text),), (text,))
    suite = Suite(text, (prompt, replace(prompt, index=1)), notes=(text,))
    models = [(ModelInfo(name=f"{text}{n}", entry=text, step=n), n) for n in (0, 1)]
    replies = {"reply": text, "text": text}
    page = open_report(create_sweep(tmp_path, models, suite, lambda *_: replies, judge=text))

    expect(page.locator(".card .prompt").first).to_have_text(text)
    expect(page.locator(".card pre")).to_have_text([text] * 8)
    expect(get_row_names(page, "Ranking").first).to_have_text(f"{text}1")
    expect(page.locator(".legendtext").first).to_contain_text("</script><!--<")
    assert page.title().startswith(text)
    assert page.locator("#injected, .chart a[*|href]").count() == 0


@pytest.mark.slow
def test_model_outside_example_budget_names_option(open_report, tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "MAX_MODELS_WITH_EXAMPLES", 2)
    page = open_report(create_training_run(tmp_path))
    get_cell(page, "Ranking", "run/step-100", "Score").click()
    expect(page.locator("#examples")).to_contain_text("--model NAME")


@pytest.mark.slow
@pytest.mark.parametrize("model_count", [0, 2])
def test_report_renders_before_any_result(open_report, tmp_path, model_count):
    models = [(create_checkpoint(step), 0) for step in range(model_count)]
    page = open_report(create_sweep(tmp_path, models, override=lambda *_: MISSING))
    expect(page.locator("h1")).to_have_text("No overall score yet")
    expect(page.locator("#provenance")).to_contain_text(SUITE.checksum)


@pytest.mark.slow
def test_diversity_page_plots_lengths_and_projection(open_url, tmp_path):
    words = {"median": 3, "p10": 2, "p90": 4, "counts": {2: 1, 4: 3}}
    suite = {"prompts": 4, "unique": 1, "beyond_77_tokens": 0, "questions": 0, "yes": None}
    statistics = {"encoder": "clip", "length": "short", "similarity": 0.85}
    statistics["suites"] = {"mine": suite | {"words": words, "closest": []}}
    (tmp_path / "p.html").write_text(build_diversity_page(statistics, {"mine": [(1, 2, "A cat")]}))
    page = open_url((tmp_path / "p.html").as_uri())
    assert get_traces(page, "Lengths") == [{"x": [2, 4], "y": [25, 75]}]
    assert get_traces(page, "t-SNE map") == [{"x": [1], "y": [2]}]


@pytest.mark.soak
def test_report_renders_published_verdicts(shared_data, cli, open_url, tmp_path):
    with tarfile.open(shared_data / "tiif-bench/verdicts-qwenvl.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    result = cli("report", tmp_path / "eval_results", "--allow-partial", "-o", tmp_path / "p.html")
    assert result.out.strip() == str(tmp_path / "p.html")

    page = open_url((tmp_path / "p.html").as_uri())
    expect(get_row_names(page, "Ranking")).to_have_count(25)
    expect(get_row_names(page, "Ranking").first).to_have_text("GPT-4opartial")
    expect(get_table(page, "By type").locator("thead th")).to_have_count(40)
    get_cell(page, "By type", "sd3", "style").click()
    expect(page.get_by_role("status")).to_have_text("60 images, worst first.")
    expect(page.locator(".card").first).to_contain_text("The judge's reply")
