"""Find questions that belong to another prompt, by the overlap of English word stems."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tiif_ray.suites.suite import Prompt

_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        """
        a about all an and answer any appear appears are as at be been being both but by can
        clearly contain contains depict depicted depicts did do does each exactly for from has have
        image in include includes is it its more no not of on one or other photo picture present
        scene see seen show shown shows some than that the their them there these they this those
        to visible was were what which while with yes you generated number quantity readable figure
        """,
    )
)
_NUMBERS = ("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_CANONICAL_WORDS = {
    **{"men": "man", "women": "woman", "people": "person", "mice": "mouse", "knives": "knife"},
    **{str(number): word for number, word in enumerate(_NUMBERS, 2)},
}
_MAX_CANDIDATES_PER_WORD = 50  # Keeps the search linear in the number of prompts.
_NEIGHBOR_DISTANCE = 3
_MIN_SWAP_GAIN = 0.2


@dataclass(frozen=True, slots=True)
class MisplacedQuestions:
    prompt: Prompt
    other_prompt: Prompt
    question: str
    is_whole_row: bool
    is_confirmed: bool
    """The other prompt's questions are misplaced too, as when rows are swapped or shifted."""


def find_misplaced_questions(prompts: Sequence[Prompt]) -> Iterator[MisplacedQuestions]:
    index = _StemIndex(prompts)
    matches = {row: match for row in range(len(prompts)) if (match := index.match_row(row)) >= 0}
    matches |= {other: row for row, other in matches.items() if index.is_swap(row, other)}
    for row, prompt in enumerate(prompts):
        if (other := matches.get(row, -1)) >= 0:
            # Prompts that share one generic question are no evidence of a reordering.
            is_confirmed = other in matches and prompt.questions != prompts[other].questions
            yield MisplacedQuestions(
                prompt, prompts[other], prompt.questions[0].text, True, is_confirmed
            )
            continue
        for question in prompt.questions:
            # A question that expects no may ask about something that the prompt never names.
            if question.expected and (other := index.match_question(row, question.text)) >= 0:
                yield MisplacedQuestions(prompt, prompts[other], question.text, False, False)


class _StemIndex:
    def __init__(self, prompts: Sequence[Prompt]) -> None:
        self._prompt_stems = [
            _extract_stems(" ".join([*prompt.texts.values(), *prompt.targets]))
            for prompt in prompts
        ]
        # A long prompt shares a word or two with almost any question, so other prompts are
        # matched by their shortest text.
        self._short_stems = [_extract_stems(min(p.texts.values(), key=len)) for p in prompts]
        self._question_stems = [
            _extract_stems(" ".join(question.text for question in p.questions)) for p in prompts
        ]
        self._rows_by_stem: dict[str, list[int]] = defaultdict(list)
        for row, stems in enumerate(self._short_stems):
            for stem in stems:
                self._rows_by_stem[stem].append(row)

    def match_row(self, row: int) -> int:
        """Return the row whose prompt fits the questions of `row` much better, or -1."""
        stems = self._question_stems[row]
        own_overlap = _compute_overlap(stems, self._prompt_stems[row])
        if not stems or own_overlap > 1 - _MIN_SWAP_GAIN:
            return -1
        rare_stems = sorted(
            filter(self._rows_by_stem.__contains__, stems),
            key=lambda stem: (len(self._rows_by_stem[stem]), stem),
        )[:3]
        candidates = {*self._get_neighbors(row)}.union(
            *(self._rows_by_stem[stem][:_MAX_CANDIDATES_PER_WORD] for stem in rare_stems)
        )
        ranked = sorted(
            candidates - {row},
            key=lambda other: (-len(stems & self._short_stems[other]), abs(other - row), other),
        )[:10]
        if swaps := [other for other in ranked if self.is_swap(row, other)]:
            return swaps[0]
        overlap = _compute_overlap(stems, self._short_stems[ranked[0]]) if ranked else 0
        is_better = overlap > 0 and (own_overlap == 0 or overlap >= max(2 * own_overlap, 0.6))
        return ranked[0] if own_overlap < 0.5 and is_better else -1

    def match_question(self, row: int, question: str) -> int:
        """Return a neighboring row that fits `question` if its own prompt does not, or -1."""
        stems = _extract_stems(question)
        if stems & self._prompt_stems[row]:
            return -1
        neighbors = self._get_neighbors(row)
        return next(
            (r for r in neighbors if _compute_overlap(stems, self._short_stems[r]) > 0.5), -1
        )

    def is_swap(self, first: int, second: int) -> bool:
        """Whether exchanging the two rows' questions clearly improves the fit of both."""
        return all(
            _compute_overlap(self._question_stems[row], self._prompt_stems[other])
            - _compute_overlap(self._question_stems[row], self._prompt_stems[row])
            >= _MIN_SWAP_GAIN
            for row, other in ((first, second), (second, first))
        )

    def _get_neighbors(self, row: int) -> range:
        end = min(row + _NEIGHBOR_DISTANCE + 1, len(self._short_stems))
        return range(max(row - _NEIGHBOR_DISTANCE, 0), end)


def _compute_overlap(question_stems: set[str], prompt_stems: set[str]) -> float:
    return len(question_stems & prompt_stems) / max(len(question_stems), 1)


def _extract_stems(text: str) -> set[str]:
    return set(map(_get_stem, set(re.findall(r"\w+", text.casefold())) - _STOP_WORDS))


@functools.lru_cache(maxsize=1 << 16)
def _get_stem(word: str) -> str:
    return re.sub(r"(?<=...)(ing|e?s|e)$", "", _CANONICAL_WORDS.get(word, word))[:4]
