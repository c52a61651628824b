"""Navigation in the page, whose view state is its URL, in headless Chromium."""

import shutil
from dataclasses import replace

import pytest

from tests.support.report_page import expect, get_cell, get_chart, get_row_names, get_table
from tests.support.report_sweeps import (
    MISSING,
    SUITE,
    create_checkpoint,
    create_sweep,
    create_training_run,
)
from tiif_ray.report.html import thumbnails
from tiif_ray.suites.subset import select_subset

pytestmark = pytest.mark.slow

READ_VIEW = """() => ({
  theme: document.documentElement.dataset.theme,
  controls: [...document.querySelectorAll("select, input")].map((control) => control.value),
  text: [...document.querySelectorAll("h1, table, .card")].map((element) => element.textContent),
  sorted: [...document.querySelectorAll("[aria-sort]")].map((th) => th.textContent + th.ariaSort),
})"""


def create_grid(directory, step_count, suite=SUITE, reverse=False):
    """Four grid points for each step, with the best accuracy at the last step."""
    models = [
        create_checkpoint(step, "full", axes={"guidance": guidance, "weights": weights})
        for step in range(step_count)
        for guidance in (1.5, 4.5)
        for weights in ("ema", "raw")
    ]
    accuracies = [index / len(models) for index in range(len(models))][:: -1 if reverse else 1]
    pairs = list(zip(models, accuracies, strict=True))
    return create_sweep(directory, pairs, suite, baseline=models[0].name)


def test_link_reload_and_history_restore_view_of_100_models(open_report, open_url, tmp_path):
    suite = select_subset(SUITE, count=6)
    other = create_grid(tmp_path, 25, replace(suite, name="other & more"), reverse=True)
    page = open_report(create_grid(tmp_path, 25, suite), other)
    expect(page.locator("#timeline img").first).to_be_attached()
    expect(get_row_names(page, "Ranking")).to_have_count(12)
    expect(get_row_names(page, "Rank correlations")).to_have_count(1)
    initial_view = page.evaluate(READ_VIEW)

    page.get_by_label("Suite", exact=True).select_option("other & more")
    get_table(page, "Ranking").get_by_label("Sort by Model").dblclick()
    page.locator("#weakness").get_by_label("Prompts").select_option("Long")
    page.get_by_label("Filter models").fill("GUIDANCE*=ema")
    page.locator("#ranking").get_by_role("button", name="Show more (12 of 50)").first.click()
    page.get_by_role("button", name="Dark theme").click()
    page.get_by_label("Beside").select_option("full/step-3/guidance=4.5,weights=raw")
    page.get_by_label("Search prompts").fill("shape+color")
    expect(page.locator(".card")).to_have_count(2)

    expect(get_row_names(page, "Ranking")).to_have_count(50)
    expect(get_row_names(page, "Ranking").first).to_have_text(
        "full/step-24/guidance=4.5,weights=ema"
    )
    expect(page.locator("#weakness").get_by_label("Prompts")).to_have_value("Long")
    expect(page.locator("body")).to_have_css("background-color", "rgb(16, 19, 24)")
    view, copy = page.evaluate(READ_VIEW), open_url(page.url)
    expect(copy.locator("#examples h2")).to_be_in_viewport()
    page.reload()
    for restored in (copy, page):
        expect(restored.locator("#timeline img").first).to_be_attached()
        expect(restored.locator(".card")).to_have_count(2)
        assert restored.evaluate(READ_VIEW) == view
    while "#" in page.url:
        page.go_back()
    expect(page.locator(".card")).to_have_count(8)
    assert page.evaluate(READ_VIEW) == initial_view


def test_back_returns_from_examples_to_table(open_report, open_url, tmp_path):
    page = open_report(create_training_run(tmp_path))
    get_table(page, "By dimension").get_by_label("Sort by designer").focus()
    for key in ("Tab", "ArrowDown", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#examples h2")).to_be_focused()
    expect(page.locator(".card h4").first).to_contain_text("run/step-200")
    expect(page.locator(".card").first).to_contain_text("numeracy")
    expect(get_table(page, "By dimension")).not_to_be_in_viewport()

    page.go_back()
    expect(get_table(page, "By dimension")).to_be_in_viewport()
    expect(page.locator(".card h4").first).to_contain_text("run/step-300")
    page.get_by_role("link", name="Ranking").click()
    get_cell(page, "Ranking", "run/step-100", "Score").click()
    page.go_back()
    expect(get_table(page, "Ranking")).to_be_in_viewport()

    invalid = "suite=x&model=x&order=x&scope=x&cards=-1&sort.Ranking=x&section=x&image.item=x"
    page.goto(f"{page.url.partition('#')[0]}#{invalid}")
    expect(page.locator(".card h4").first).to_contain_text("run/step-300")
    expect(page.locator(".card")).to_have_count(8)


def test_curve_point_search_and_filter_select_expected_items(open_report, tmp_path):
    def override(name, item):
        return MISSING if (name, str(item)) == ("run/step-200", "text/short/1") else {}

    page = open_report(create_training_run(tmp_path, override=override))
    item_ids = page.locator(".card-header span")
    chart = get_chart(page, "overall by step")
    chart.scroll_into_view_if_needed()
    chart.locator(".scatterlayer .trace").last.locator(".point").nth(1).click(force=True)
    expect(page.locator(".card h4").first).to_contain_text("run/step-200")
    expect(page.get_by_role("status")).to_contain_text("16 images")
    expect(item_ids).to_contain_text(["/long/"] * 8)

    expect(get_cell(page, "Ranking", "run/step-200", "Caveats")).to_contain_text("text/short/1.")
    page.get_by_label("Search prompts").fill("text/short/1.")
    expect(item_ids).to_have_text(["text/short/1"])
    page.get_by_label("Search prompts").fill("Shape+Color")
    expect(item_ids).to_contain_text(["shape+color/long/"] * 2)

    page.get_by_label("Filter models").fill("absent")
    for section in ("#ranking", "#training", "#weakness"):
        expect(page.locator(section)).to_contain_text("No model matches")


def test_full_image_falls_back_to_embedded_copy(open_report, open_url, tmp_path, monkeypatch):
    monkeypatch.setattr(thumbnails, "MAX_COUNT", 15)
    page = open_report(create_training_run(tmp_path))
    page.locator("#timeline button.image").first.click()
    full_image = page.locator("dialog img[src^='./images/']")
    expect(full_image).to_have_js_property("naturalWidth", 2)

    (tmp_path / "copy").mkdir()
    shutil.copy(tmp_path / "report.html", tmp_path / "copy")
    page = open_url(page.url.replace("/report.html", "/copy/report.html"))
    expect(page.locator("dialog img[src^='data:']")).to_have_js_property("naturalWidth", 2)
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_be_hidden()
    assert "image." not in page.url
    expect(page.locator("#timeline img[src^='data:image/webp']")).to_have_count(15)
    page.locator(".card").first.scroll_into_view_if_needed()
    expect(page.locator(".cards")).to_contain_text("Not embedded")

    page.get_by_label("Search prompts").fill("solemn air")
    expect(page.locator(".card")).to_have_count(1)
    page.get_by_role("button", name="Add to film strip").click()
    page.reload()
    expect(get_row_names(page, "Film strip").first).to_contain_text("solemn air")


def test_narrow_screen_keeps_whole_model_names_visible(open_report, tmp_path):
    page = open_report(create_grid(tmp_path, 2), width=390)
    legend = get_chart(page, "overall by step").locator(".legendtext")
    expect(legend.first).to_have_text("full, guidance 4.5, weights raw")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    name = get_row_names(page, "Ranking").first
    name.scroll_into_view_if_needed()
    assert name.evaluate("cell => cell.closest('.scroll').scrollLeft += 10000") > 0
    expect(name).to_be_in_viewport(ratio=0.99)
    is_clipped = (
        "cell => cell.scrollWidth > cell.clientWidth || cell.scrollHeight > cell.clientHeight"
    )
    assert not page.locator("tbody th.sticky").evaluate_all(f"cells => cells.some({is_clipped})")
