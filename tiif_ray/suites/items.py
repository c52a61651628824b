"""A suite expanded into items: one for each prompt, length and sample."""

from dataclasses import dataclass
from functools import cached_property

from tiif_ray.records import EvaluationInput
from tiif_ray.suites.suite import Prompt, Suite
from tiif_ray.utils.hashing import compute_digest


@dataclass(frozen=True, slots=True)
class Item:
    """One image to evaluate: a prompt at one length, and one of its samples."""

    prompt: Prompt
    length: str
    sample: int

    @property
    def text(self) -> str:
        return self.prompt.texts[self.length]

    def __str__(self) -> str:
        name = f"{self.prompt.type}/{self.length}/{self.prompt.index}"
        return f"{name}#{self.sample}" if self.sample else name


@dataclass(frozen=True)
class Items:
    """Every item, ordered by prompt, then length, then sample. Tables have a row for each."""

    suite: Suite
    samples: int = 1
    seed: int = 0

    @cached_property
    def rows(self) -> tuple[Item, ...]:
        return tuple(
            Item(prompt, length, sample)
            for prompt in self.suite.prompts
            for length in self.suite.lengths
            if length in prompt.texts
            for sample in range(self.samples)
        )

    @cached_property
    def seeds(self) -> tuple[int, ...]:
        """Derived only from the job's seed, the text and the sample. Every API accepts 31 bits."""
        return tuple(
            int(compute_digest(self.seed, i.text, i.sample)[:8], 16) >> 1 for i in self.rows
        )

    def get_evaluation_input(self, row: int) -> EvaluationInput:
        item = self.rows[row]
        return EvaluationInput(
            tuple(q.text for q in item.prompt.questions), item.text, self.seeds[row]
        )

    def __len__(self) -> int:
        return len(self.rows)
