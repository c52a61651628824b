"""Parse yes and no answers from a reply."""

import re

_ANSWER = re.compile(
    r"""
    (?: [\s*_`"“'#>•+\-–\[(]                        # bullets, emphasis, quotes
      | (?:q|a|question\ ?|answer\ ?)? \d{1,3}(?!\d) [.):\]]?
      | answer [*_]* :
    )*+
    (?! no\ (?:problem|worries|doubt|matter)\b
      | yes [*_"”']* \s* (?:or|and|/) \s* [*_"“']* no\b
    )
    (yes|no) (?![^\W_]) (?!-\w)
    """,
    re.IGNORECASE | re.VERBOSE,
)
_CONTINUED_SENTENCE = re.compile(r" +\w")
REASONING_TAG = re.compile(r"[<\[◁](/?)(?:think|thinking|reasoning)[>\]▷]", re.IGNORECASE)


def _strip_reasoning(reply: str) -> str:
    """Return the text after the last reasoning block, or nothing if that block is unclosed."""
    tags = list(REASONING_TAG.finditer(reply))
    if not tags:
        return reply
    return reply[tags[-1].end() :] if tags[-1][1] else ""


def parse_answers(reply: str) -> list[bool]:
    """Return the answer of each line that starts with one. Other lines are commentary."""
    matches = map(_ANSWER.match, _strip_reasoning(reply).splitlines())
    return [match[1].lower() == "yes" for match in matches if match]


def parse_single_answer(reply: str) -> bool | None:
    """Return the answer to one question, or None if the reply has none or contradicts itself.

    After the first line, an answer must stand alone: "Sorry.\\nNo faces can be named" is a refusal.
    """
    answers = {
        match[1].lower() == "yes"
        for index, line in enumerate(_strip_reasoning(reply).strip().splitlines())
        if (match := _ANSWER.match(line))
        and (index == 0 or not _CONTINUED_SENTENCE.match(line, match.end()))
    }
    return answers.pop() if len(answers) == 1 else None
