"""Cache keys. Batch sizes, paths, names and library versions are in none of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import pyarrow as pa

from tiif_ray.suites.items import Items
from tiif_ray.utils.hashing import compute_digest


@dataclass(frozen=True, slots=True)
class StageInfo:
    """The stored identity of a judge, OCR engine or scorer."""

    table: Literal["verdicts", "readings", "ratings"]
    name: str
    key: str
    label: str
    is_seeded: bool = False
    """Whether its results depend on the item's seed."""
    validates_replies: bool = True
    """False for a job that predates reply validation, so that its scores stay as they were."""

    def to_json(self) -> dict[str, Any]:
        return {
            "table": self.table,
            "name": self.name,
            "key": self.key,
            "label": self.label,
            "seeded": self.is_seeded,
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any], *, validates_replies: bool) -> Self:
        table, name, key, label = (document[key] for key in ("table", "name", "key", "label"))
        return cls(table, name, key, label, document["seeded"], validates_replies)


def compute_backend_key(identity: Mapping[str, Any], content_digests: Mapping[str, str]) -> str:
    """The key of a model or evaluator, from its settings and its artifacts' digests by role."""
    return compute_digest(identity, content_digests)


def compute_dataset_key(items: Items) -> str:
    """Models are comparable only if they have the same dataset key."""
    return compute_digest(items.suite.checksum, items.samples, items.seed)


def compute_request_keys(items: Items, texts: Sequence[str] | None = None) -> pa.Array:
    """The key of each item's image within a model: the generator's prompt text and the seed."""
    texts = texts or [item.text for item in items.rows]
    return pa.array(map(compute_digest, texts, items.seeds), pa.string())


def compute_input_keys(items: Items, stage: StageInfo) -> pa.Array:
    """The key of each item's inputs to `stage`, other than the image. Null if it is skipped."""

    def compute_input_key(index: int) -> str | None:
        item = items.rows[index]
        if stage.table == "readings":
            return "" if item.prompt.targets else None
        if stage.table == "ratings":
            return compute_digest(item.text)
        if not item.prompt.questions:
            return None
        questions = [question.text for question in item.prompt.questions]
        return compute_digest(questions, items.seeds[index] if stage.is_seeded else None)

    return pa.array(map(compute_input_key, range(len(items))), pa.string())
