"""Playwright locators for report.html."""

import pytest

expect = pytest.importorskip("playwright.sync_api").expect


def get_table(page, name):
    return page.get_by_role("table", name=name, exact=True)


def get_row_names(page, table_name):
    return get_table(page, table_name).locator("tbody th")


def get_cell(page, table_name, row_name, column_name):
    table = get_table(page, table_name)
    headers = table.locator("thead tr").last.locator("th").all_text_contents()
    row = table.locator("tbody tr").filter(has=page.locator(f"th[title='{row_name}']"))
    return row.locator("> *").nth(headers.index(column_name))


def get_chart(page, label):
    chart = page.get_by_role("img", name=label, exact=True)
    expect(chart).not_to_be_empty()
    return chart


def get_traces(page, label):
    return get_chart(page, label).evaluate("chart => chart.data.map(({x, y}) => ({x, y}))")


def get_example_scores(page):
    titles = page.locator(".card h4").all_text_contents()
    return [int(title.rpartition(": ")[2].rstrip("%")) for title in titles]
