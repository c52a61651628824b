"""Export `scores.csv`, `verdicts.csv` and `images.csv`."""

import codecs
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tiif_ray.metrics.suite_results import get_rating_column
from tiif_ray.metrics.tables import TableBuilder
from tiif_ray.report.exports.common import describe_incomplete_models
from tiif_ray.report.table_formats import FORMULA_PATTERN
from tiif_ray.results import Results


def export_csv(results: Results, directory: Path) -> list[str]:
    directory.mkdir(parents=True, exist_ok=True)
    _write_csv(directory / "scores.csv", [results.scores_table()])
    builders = [(TableBuilder(suite), suite.models) for suite in results.suites]
    verdicts = (
        builder.build_verdicts_table(model) for builder, models in builders for model in models
    )
    _write_csv(directory / "verdicts.csv", verdicts)
    scorers = (scorer for suite in results.suites for scorer in suite.scorers)
    rating_columns = list(dict.fromkeys(map(get_rating_column, scorers)))
    images = (
        _align_ratings(builder.build_images_table(model), rating_columns)
        for builder, models in builders
        for model in models
    )
    _write_csv(directory / "images.csv", images)
    return describe_incomplete_models(results)


def _align_ratings(table: pa.Table, rating_columns: list[str]) -> pa.Table:
    """Give every suite the same columns, since suites may have different scorers."""
    columns = {name: table[name] for name in table.column_names}
    nulls = pa.nulls(len(table), pa.float64())
    ratings = {name: columns.pop(name, nulls) for name in rating_columns}
    return pa.table(columns | ratings)


def _write_csv(path: Path, tables: Iterable[pa.Table]) -> None:
    with path.open("wb") as file:
        file.write(codecs.BOM_UTF8)  # Without it, Excel decodes the file in the system code page.
        for index, table in enumerate(tables):
            columns = [_to_csv_column(column) for column in table.columns]
            options = pyarrow.csv.WriteOptions(include_header=index == 0)
            pyarrow.csv.write_csv(pa.table(columns, table.column_names), file, options)


def _to_csv_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_list(column.type):
        column = pc.binary_join(column, " | ")
    if column.type == pa.string():
        return pc.replace_substring_regex(column, FORMULA_PATTERN, r"'\1")
    return column
