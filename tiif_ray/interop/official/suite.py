"""Infer the prompts and questions that a directory of official results should cover."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from tiif_ray.errors import InputError
from tiif_ray.interop.official.ocr import LENGTHS, OcrFile
from tiif_ray.interop.official.verdicts import Key, ModelVerdicts, QuestionSet
from tiif_ray.suites.loader import load_suite
from tiif_ray.suites.official import COUNTS, REPAIR_NOTE
from tiif_ray.suites.suite import Prompt, Question, Suite
from tiif_ray.suites.targets import NOTE_START

UNKNOWN = "(not in the verdict files)"

# The published `testmini` verdicts are numbered by their rows in `test`, which differ only here.
PUBLISHED_ROWS = {
    "real_world": (
        27, 0, 8, 9, 71, 22, 68, 3, 85, 53, 6, 50, 96, 80, 64, 1, 94, 4, 7, 67, 48, 2, 16, 95, 5,
    ),
    "style": (
        228, 217, 11, 254, 41, 19, 171, 275, 166, 36, 83, 282, 258, 255, 134, 39, 186, 118, 23, 104,
        144, 193, 84, 154, 204, 95, 79, 135, 239, 290,
    ),
}  # fmt: skip
_MISALIGNED_NOTE = (
    "Verdicts from the official scripts ask other prompts' questions about rows 23 to 70 of "
    "`comparison`. They are scored against those questions."
)
_GARBLED_TARGETS_NOTE = (
    f"{NOTE_START}52 of the 300 long text prompts in `test` drop or garble a target word."
)

PromptId = tuple[str, int]  # Type and index.


def get_question_set(prompt: Prompt) -> QuestionSet:
    return tuple((question.text.strip(), question.expected) for question in prompt.questions)


def infer_suite(models: Collection[ModelVerdicts], origin: str, *, allow_partial: bool) -> Suite:
    """Return the smallest official split that covers every file. May renumber `models`."""
    published, unpublished_ids = [], set()
    for model in models:
        if _has_published_indices(model):
            published.append(model)
        else:
            unpublished_ids |= _get_prompt_ids(model)
    notes: tuple[str, ...] = ()
    if _split_contains("testmini", unpublished_ids):
        name, rows = "tiif:testmini", _get_split_rows("testmini")
        if any(prompt_type in PUBLISHED_ROWS for prompt_type, _ in unpublished_ids):
            _renumber_files(published)
        elif published:
            rows |= PUBLISHED_ROWS
    elif _split_contains("test", unpublished_ids):
        name, rows, notes = "tiif:test", _get_split_rows("test"), (_MISALIGNED_NOTE,)
    elif allow_partial:
        name, rows = "an unknown suite", defaultdict(list)
        notes = ("Prompts without any verdict file are not counted as missing: pass --suite.",)
        for prompt_type, index in sorted(unpublished_ids.union(*map(_get_prompt_ids, published))):
            rows[prompt_type] = [*rows[prompt_type], index]
    else:
        prompt_type, index = min(
            prompt_id for prompt_id in unpublished_ids if not _split_contains("test", [prompt_id])
        )
        raise InputError(
            f"{origin}: TIIF-Bench has no prompt {index} of type {prompt_type!r}, so missing "
            "verdicts cannot be detected. Name the suite with --suite, or add --allow-partial."
        )
    question_sets = _vote_on_questions(models)
    prompts = (
        _create_prompt(
            prompt_type, index, question_sets.get((prompt_type, index), ((UNKNOWN, True),))
        )
        for prompt_type, indices in rows.items()
        for index in indices
    )
    return Suite(name, tuple(prompts), notes=notes)


def align_suite(suite: Suite, models: Collection[ModelVerdicts], origin: str) -> Suite:
    """Adapt `suite` to the official scripts' misaligned questions. May renumber `models`."""
    indices = defaultdict(list)
    for prompt in suite.prompts:
        indices[prompt.type].append(prompt.index)
    if all(
        indices[prompt_type] == list(range(len(rows)))
        for prompt_type, rows in PUBLISHED_ROWS.items()
    ):
        _renumber_files([model for model in models if _has_published_indices(model)])
    question_sets = _vote_on_questions(models)
    shared = [p for p in suite.prompts if (p.type, p.index) in question_sets]
    differing = [p for p in shared if question_sets[p.type, p.index] != get_question_set(p)]
    if question_sets and len(differing) >= len(shared) / 2:
        raise InputError(
            f"{origin}: these verdicts answer other questions than those of {suite.name}. "
            "Name the suite that they were judged on."
        )
    repaired = {get_question_set(p): p.questions for p in suite.prompts if p.type == "comparison"}
    swapped = {
        p.index: replace(p, questions=repaired[question_sets[p.type, p.index]])
        for p in differing
        if REPAIR_NOTE in suite.notes and p.type == "comparison"
        if question_sets[p.type, p.index] in repaired
    }
    if not swapped:
        return suite
    prompts = (swapped.get(p.index, p) if p.type == "comparison" else p for p in suite.prompts)
    notes = (_MISALIGNED_NOTE if note == REPAIR_NOTE else note for note in suite.notes)
    return replace(suite, prompts=tuple(prompts), notes=tuple(notes))


def create_text_suite(suite: Suite | None, files: Collection[OcrFile]) -> Suite:
    """Return the text prompts without questions, for OCR results that have no verdicts."""
    if suite is not None:
        prompts = tuple(replace(p, questions=()) for p in suite.prompts if p.type == "text")
        if not prompts:
            raise InputError(f"{suite.name} has no prompts of type `text`. Name another suite.")
        return replace(suite, prompts=prompts)
    last_index, path = max((max(file.targets), file.path) for file in files)
    if last_index >= COUNTS["test"]["text"]:
        raise InputError(
            f"{path}: TIIF-Bench has no text prompt {last_index}. Name the suite: --suite."
        )
    split = next((split for split in COUNTS if COUNTS[split]["text"] == last_index + 1), None)
    note = "The OCR results end where no official split does. Check them with --suite."
    prompts = tuple(_create_prompt("text", index, ()) for index in range(last_index + 1))
    if split is None:
        return Suite(f"the first {last_index + 1} text prompts", prompts, notes=(note,))
    return Suite(f"tiif:{split}", prompts)


def add_targets(suite: Suite, files: Collection[OcrFile]) -> Suite:
    """Take target words from the OCR files, else from `suite`, else from the published split."""
    merged: dict[int, tuple[str, ...]] = {}
    for file in files:
        for index, words in file.targets.items():
            if words and _normalize_words(merged.setdefault(index, words)) != _normalize_words(
                words
            ):
                raise InputError(
                    f"{file.path}: text: image {index} has other target words in another model's "
                    "file. Make them agree."
                )
    is_inferred = any(UNKNOWN in prompt.texts.values() for prompt in suite.prompts)
    if is_inferred and any(index not in merged for file in files for index in file.targets):
        split = suite.name if suite.name == "tiif:testmini" else "tiif:test"
        published = (prompt for prompt in load_suite(split).prompts if prompt.type == "text")
        merged = {prompt.index: prompt.targets for prompt in published} | merged

    def add_prompt_targets(prompt: Prompt) -> Prompt:
        targets = merged.get(prompt.index) or prompt.targets
        if not targets and (sources := [file for file in files if prompt.index in file.targets]):
            raise InputError(
                f"{sources[0].path}: text: image {prompt.index} has no target words, here or in "
                f"{suite.name}. Add them."
            )
        # With a placeholder target, an image that is in no file counts as missing.
        return replace(prompt, targets=targets or (UNKNOWN,) * is_inferred)

    prompts = (
        add_prompt_targets(prompt) if prompt.type == "text" else prompt for prompt in suite.prompts
    )
    return replace(
        suite, prompts=tuple(prompts), notes=(*suite.notes, *[_GARBLED_TARGETS_NOTE] * is_inferred)
    )


def _normalize_words(words: tuple[str, ...]) -> list[str]:
    return " ".join(words).lower().split()


def _create_prompt(prompt_type: str, index: int, question_set: QuestionSet) -> Prompt:
    questions = tuple(Question(text, expected) for text, expected in question_set)
    return Prompt(prompt_type, index, dict.fromkeys(LENGTHS, UNKNOWN), questions)


def _get_split_rows(split: str) -> dict[str, Collection[int]]:
    return {prompt_type: range(count) for prompt_type, count in COUNTS[split].items()}


def _split_contains(split: str, prompt_ids: Collection[PromptId]) -> bool:
    return all(index < COUNTS[split].get(prompt_type, 0) for prompt_type, index in prompt_ids)


def _get_prompt_ids(model: ModelVerdicts) -> set[PromptId]:
    return {(prompt_type, index) for prompt_type, _, index, _ in model.files}


def _has_published_indices(model: ModelVerdicts) -> bool:
    prompt_ids = _get_prompt_ids(model)
    rows: Mapping[str, Collection[int]] = _get_split_rows("testmini") | PUBLISHED_ROWS
    return not _split_contains("testmini", prompt_ids) and all(
        i in rows.get(prompt_type, ()) for prompt_type, i in prompt_ids
    )


def _renumber_files(models: Collection[ModelVerdicts]) -> None:
    """Replace the published prompt indices with those of `testmini`."""

    def renumber_key(key: Key) -> Key:
        prompt_type, length, index, sample = key
        rows = PUBLISHED_ROWS.get(prompt_type)
        return (prompt_type, length, rows.index(index), sample) if rows else key

    for model in models:
        model.files = {renumber_key(key): file for key, file in model.files.items()}


def _vote_on_questions(models: Collection[ModelVerdicts]) -> dict[PromptId, QuestionSet]:
    """Return each prompt's questions by a vote, in which models with more files weigh more."""
    votes: Counter[tuple[PromptId, QuestionSet]] = Counter()
    for model in models:
        for (prompt_type, _, index, _), file in model.files.items():
            if file.questions:
                votes[(prompt_type, index), file.questions] += len(model.files)
    return {
        prompt_id: question_set for (prompt_id, question_set), _ in reversed(votes.most_common())
    }
