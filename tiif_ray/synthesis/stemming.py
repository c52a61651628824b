"""Match concepts in English text regardless of inflection."""

import re

# Spatial prepositions and negations are not stop words: the benchmark tests them.
_STOP_WORDS = frozenset(
    """a an the of to in on at is are was be it its and or but with than from that there this does
    do has have one other image picture scene""".split()  # noqa: SIM905
)
_NUMBERS = dict(enumerate("zero one two three four five six seven eight nine ten".split()))  # noqa: SIM905
_IRREGULAR = {
    "men": "man",
    "women": "woman",
    "children": "child",
    "people": "person",
    "mice": "mouse",
    "geese": "goose",
    "grey": "gray",
    "wooden": "wood",
    "woolen": "wool",
    "metallic": "metal",
    **{str(number): word for number, word in _NUMBERS.items()},
    **dict.fromkeys(("without", "not", "none", "never", "absent", "missing"), "no"),
}
_SUFFIX = re.compile(r"(?<=\w{3})(?:ing|ed|es|(?<!s)s)$")
_QUOTED = re.compile(r"""["“]([^"“”]+)["”]|(?<!\w)['‘](\w[^‘]*?)['’](?!\w)""")


def split_words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold().replace("n't", " not"))


def get_stems(text: str) -> set[str]:
    return {_stem_word(word) for word in split_words(text) if word not in _STOP_WORDS}


def contains_concept(text: str, concept: str) -> bool:
    return get_stems(concept) <= get_stems(text)


def contains_negation(text: str) -> bool:
    return "no" in get_stems(text)


def extract_quoted_text(text: str) -> list[str]:
    """Return the quoted strings, without trailing periods and commas."""
    quotations = (
        (double or single).strip().rstrip(".,") for double, single in _QUOTED.findall(text)
    )
    return list(filter(None, quotations))


def _stem_word(word: str) -> str:
    root = _SUFFIX.sub("", _IRREGULAR.get(word, word))
    # Undo spelling changes: carry and carries, vase and vases, hug and hugging, shelf and shelves.
    return re.sub(r"(\w)\1$", r"\1", re.sub(r"(?<=\w{3})[eiy]$", "", root)).replace("v", "f")
