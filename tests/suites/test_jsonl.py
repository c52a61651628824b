from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.suite_layouts import write_lines
from tiif_ray.errors import InputError
from tiif_ray.metrics.rules import RULES
from tiif_ray.suites.jsonl import dump_suite, parse_suite
from tiif_ray.suites.loader import load_suite
from tiif_ray.suites.suite import Prompt, Question, Suite
from tiif_ray.suites.taxonomy import TYPES
from tiif_ray.utils import text_io

VALID_ROW = {"short": "a cat", "questions": ["Is there a cat?"]}

words = st.text(min_size=1, max_size=8).filter(str.strip)
questions = st.lists(st.builds(Question, words, st.booleans()), min_size=1, max_size=3)
prompts = st.builds(
    Prompt,
    st.sampled_from(["text", "shape+color", "own type"]),
    st.integers(0, 3),
    st.dictionaries(st.sampled_from(["short", "long", "medium"]), words, min_size=1),
    questions.map(lambda elements: (*elements, Question("And?", parents=(0,)))),
    st.lists(words, max_size=2).map(tuple),
    st.dictionaries(words, st.integers(0, 9) | words, max_size=2),
)


@given(
    st.lists(prompts, min_size=1, max_size=5, unique_by=lambda p: (p.type, p.index)),
    words,
    st.sampled_from(list(RULES)),
)
def test_dump_suite_round_trips(elements, name, rule):
    suite = Suite(name, tuple(elements), rule, (name,), {"by": name})
    parsed = parse_suite(dump_suite(suite), "file")
    assert parsed == suite
    assert parsed.lengths == suite.lengths


def test_load_suite_accepts_one_length_and_answer_spellings(tmp_path):
    question_rows = [
        "A dog?",
        {"text": "A cat?", "answer": "NO "},
        {"text": "Fur?", "answer": True},
    ]
    rows = [VALID_ROW, "", {"long": "a\u2028dog", "questions": question_rows}]
    path = write_lines(tmp_path / "pets.jsonl", rows)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\\u2028", "\u2028".encode()))
    suite = load_suite(str(path))

    assert (suite.name, suite.lengths) == ("pets", ("short", "long"))
    assert (suite.prompts[1].index, suite.prompts[1].texts) == (1, {"long": "a\u2028dog"})
    assert [question.expected for question in suite.prompts[1].questions] == [True, False, True]


@pytest.mark.parametrize(
    ("row", "expected_detail"),
    [
        ('{"short": "a dog",', "not JSON"),
        ("[1]", "not a JSON object"),
        ({**VALID_ROW, "question": []}, "Did you mean 'questions'"),
        ({"short": "a dog"}, "questions"),
        ({"questions": ["Is it?"]}, "`short`"),
        ({**VALID_ROW, "questions": [" "]}, r"questions\[0\]: is blank"),
        ({**VALID_ROW, "questions": [{"text": "Is it?", "answer": "perhaps"}]}, "perhaps"),
        ({**VALID_ROW, "questions": [{"text": "Is it?", "parents": [1]}]}, "parents"),
        ({**VALID_ROW, "questions": ["Is it?"] * 201}, "at most 200"),
        ({**VALID_ROW, "type": "../up"}, "type"),
        ({**VALID_ROW, "index": 0}, "index"),
    ],
)
def test_load_suite_names_line_and_field_of_invalid_row(tmp_path, row, expected_detail):
    with pytest.raises(InputError, match=f"own.jsonl: line 3: .*{expected_detail}"):
        load_suite(str(write_lines(tmp_path / "own.jsonl", [VALID_ROW, "", row])))


@pytest.mark.parametrize(
    ("data", "expected_detail"),
    [(b"\n", "no prompts"), ("{}".encode("utf-16"), "as UTF-8"), (b" " * 99, "the limit")],
)
def test_load_suite_rejects_empty_misencoded_or_oversized_file(
    tmp_path, monkeypatch, data, expected_detail
):
    monkeypatch.setattr(text_io, "MAX_BYTES", 50)
    (tmp_path / "own.jsonl").write_bytes(data)
    with pytest.raises(InputError, match=expected_detail):
        load_suite(str(tmp_path / "own.jsonl"))


def test_load_suite_rejects_too_many_types(tmp_path):
    path = write_lines(tmp_path / "own.jsonl", [{**VALID_ROW, "type": f"t{n}"} for n in range(201)])
    with pytest.raises(InputError, match="201 types, and the limit is 200"):
        load_suite(str(path))


def test_load_suite_lists_builtin_names_for_unknown_name():
    with pytest.raises(InputError, match="tiif:testmini, tiif:test, starter"):
        load_suite("tiif:mini")


def test_starter_suite_covers_every_type_with_both_answers():
    suite = load_suite("starter")
    counts = Counter(prompt.type for prompt in suite.prompts)
    assert counts.keys() == TYPES.keys()
    assert min(counts.values()) >= 2
    assert "model-written" in suite.notes[0]
    for prompt in suite.prompts:
        assert len(prompt.texts["long"]) > len(prompt.texts["short"])
        assert {question.expected for question in prompt.questions} == {True, False}
        assert bool(prompt.targets) == (prompt.type == "text")
