"""DPG-Bench: a CSV of questions, each of which may depend on others about the same image."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from tiif_ray.errors import InputError
from tiif_ray.suites.suite import Prompt, Question, Suite
from tiif_ray.utils.text_io import iterate_table_rows, read_bytes, validate_name
from tiif_ray.utils.validation import validate_data

logger = logging.getLogger(__name__)

FILE = "dpg_bench.csv"
NOTE = (
    "An approximation of DPG-Bench: the job's judge stands in for mPLUG-large. Do not set it "
    "beside published scores; `export --to dpg` writes the images for the official tool."
)


class _Row(BaseModel, str_strip_whitespace=True):
    item_id: Annotated[str, AfterValidator(validate_name)]
    text: str = Field(min_length=1)
    proposition_id: int
    dependency: str = Field(pattern=r"^(\d+(\.0)?[, ]*)*$")
    question_natural_language: str = Field(min_length=1)

    @property
    def parents(self) -> list[int]:
        return [n for n in map(int, re.findall(r"(?<![.\d])\d+", self.dependency)) if n]


def read_suite(files: Sequence[Path]) -> Suite:
    prompts, ignored = [], []
    for index, (name, rows) in enumerate(_read_items(files[0]).items()):
        indices = {proposition_id: rank for rank, proposition_id in enumerate(rows)}
        questions = []
        for proposition_id, row in rows.items():
            parents = tuple(indices[p] for p in row.parents if p in indices and p != proposition_id)
            if len(parents) < len(row.parents):
                ignored.append(f"{name} ({proposition_id})")
            questions.append(Question(row.question_natural_language, parents=parents))
        texts = {"short": next(iter(rows.values())).text}
        prompts.append(Prompt("dpg", index, texts, tuple(questions), meta={"item_id": name}))
    notes = [NOTE]
    if ignored:
        notes.append(
            "A question's dependency on itself, or on one that does not exist, is ignored. There "
            f"are {len(ignored)} such, starting with {', '.join(ignored[:5])}."
        )
        logger.warning("%s: %s", files[0], notes[-1])
    return Suite("DPG-Bench", tuple(prompts), "dependencies", tuple(notes))


def _read_items(path: Path) -> dict[str, dict[int, _Row]]:
    """Return each item's rows by proposition id, in file order."""
    items: dict[str, dict[int, _Row]] = defaultdict(dict)
    for location, cells in iterate_table_rows(read_bytes(path), str(path), ("item_id",)):
        row = validate_data(_Row, cells, location)
        if items[row.item_id].setdefault(row.proposition_id, row) is not row:
            raise InputError(
                f"{location}: {row.item_id} has proposition {row.proposition_id} twice."
            )
    return items
