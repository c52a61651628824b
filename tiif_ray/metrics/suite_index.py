"""A suite's items and questions as arrays, built once and shared by every model."""

from functools import cached_property

import numpy as np

from tiif_ray.suites.items import Items
from tiif_ray.suites.taxonomy import GROUPS, TYPES, get_dimension

Scope = tuple[str, ...]
"""The path of a metric in a model's scores: ("overall",) or ("dimensions", "text")."""


class SuiteIndex:
    """A cell is one prompt at one length, with all its samples. Cell arrays are prompts × lengths.

    An array named `a_b` maps the index of an `a` to the index of its `b`.
    """

    def __init__(self, items: Items) -> None:
        self.items, self.suite = items, items.suite
        self.lengths = self.suite.lengths
        prompts = self.suite.prompts

        # Another benchmark's `numeracy` type does not belong to TIIF-Bench's taxonomy.
        uses_taxonomy = self.suite.rule == "accuracy"
        suite_types = dict.fromkeys(prompt.type for prompt in prompts)
        tiif_types = [name for name in TYPES if uses_taxonomy and name in suite_types]
        self.types = list(dict.fromkeys([*tiif_types, *suite_types]))
        self.dimensions: dict[str, list[str]] = {}
        for name in self.types:
            dimension = get_dimension(name) if uses_taxonomy else name
            self.dimensions.setdefault(dimension, []).append(name)
        groups = {
            group: [name for name in tiif_types if TYPES[name] in dimensions]
            for group, dimensions in GROUPS.items()
        }
        types_by_scope: dict[Scope, list[str]] = {
            ("overall",): self.types,
            **{("groups", name): types for name, types in groups.items() if types},
            **{("dimensions", name): types for name, types in self.dimensions.items()},
        }
        self.scopes = list(types_by_scope)
        type_indices = {name: index for index, name in enumerate(self.types)}
        self.scope_mask = np.zeros((len(self.scopes), len(self.types)), bool)
        """Scopes × types. Overall is the first row, and the dimensions are the last rows."""
        for row, types in zip(self.scope_mask, types_by_scope.values(), strict=True):
            row[[type_indices[name] for name in types]] = True
        self.type_dimension = self.scope_mask[-len(self.dimensions) :].argmax(0)
        self.prompt_type = np.array([type_indices[prompt.type] for prompt in prompts])

        has_text = np.array([[length in p.texts for length in self.lengths] for p in prompts])
        counts = np.array([len(prompt.questions) for prompt in prompts])
        self.cell_mask = has_text & (counts > 0)[:, None]
        """The cells that need verdicts."""
        self.item_cell = np.flatnonzero(has_text).repeat(items.samples)
        self.item_prompt, self.item_length = np.divmod(self.item_cell, len(self.lengths))
        self.question_counts = counts[self.item_prompt]
        self.question_offsets = self.question_counts.cumsum() - self.question_counts
        """For each item, the index of its first question."""
        self.question_item = np.arange(len(self.item_cell)).repeat(self.question_counts)
        self.question_position = (
            np.arange(len(self.question_item)) - self.question_offsets[self.question_item]
        )
        """For each question about an item, its index within the prompt."""
        prompt_offsets = (counts.cumsum() - counts)[self.item_prompt]
        self.question_source = prompt_offsets[self.question_item] + self.question_position
        """For each question about an item, its index in `questions`."""
        self.questions = [question for prompt in prompts for question in prompt.questions]
        self.expected = np.array([q.expected for q in self.questions], bool)[self.question_source]

    def sum_by_item(self, question_values: np.ndarray) -> np.ndarray:
        return np.bincount(self.question_item, question_values, len(self.item_cell))

    def sum_by_cell(self, item_values: np.ndarray) -> np.ndarray:
        sums = np.bincount(self.item_cell, item_values, self.cell_mask.size)
        return sums.reshape(self.cell_mask.shape)

    def sum_by_type(self, cell_values: np.ndarray) -> np.ndarray:
        """Reduce prompts × columns to types × columns."""
        sums = [np.bincount(self.prompt_type, column, len(self.types)) for column in cell_values.T]
        return np.array(sums).T

    @cached_property
    def has_targets(self) -> np.ndarray:
        """For each item, whether its prompt has target words for OCR."""
        return np.array([bool(prompt.targets) for prompt in self.suite.prompts])[self.item_prompt]

    @cached_property
    def skills(self) -> dict[str, list[int]]:
        """The prompt indices under each of the overlapping labels in `meta["skills"]`."""
        indices: dict[str, list[int]] = {}
        for index, prompt in enumerate(self.suite.prompts):
            if isinstance(skills := prompt.meta.get("skills"), list | tuple):
                for skill in skills:
                    indices.setdefault(str(skill), []).append(index)
        return indices

    @cached_property
    def dependencies(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Child and parent question indices, grouped and ordered by the child's position."""
        edges: dict[int, list[tuple[int, int]]] = {}
        for offset, item in zip(self.question_offsets.tolist(), self.items.rows, strict=True):
            for position, question in enumerate(item.prompt.questions):
                for parent in question.parents:
                    edges.setdefault(position, []).append((offset + position, offset + parent))
        return [tuple(np.array(edges[position]).T) for position in sorted(edges)]
