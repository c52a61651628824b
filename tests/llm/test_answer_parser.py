import json
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiif_ray.llm.answer_parser import parse_answers, parse_single_answer


def parse_words(reply):
    return ["yes" if answer else "no" for answer in parse_answers(reply)]


@pytest.mark.parametrize(
    "reply",
    [
        "No problem! Here are the answers:",
        "Yes or no cannot be determined.",
        "**Yes/No**: unclear",
        '"Yes" or "no" is hard to say',
        "Yes and no.",
        "Not really.",
        "None of them.",
        "Yesterday it was.",
        "No-one is there.",
        "The answer is yes.",
        "",
    ],
)
def test_parse_answers_ignores_lines_that_resemble_answers(reply):
    assert parse_answers(reply) == []


@given(
    st.lists(
        st.tuples(
            st.sampled_from(
                ["", "  ", "1. ", "12) ", "(3) ", "- ", "* ", "• ", "Q1: ", "Answer: "]
            ),
            st.sampled_from(["", "**", "__", '"']),
            st.sampled_from(["yes", "Yes", "YES", "no", "No", "NO"]),
            st.sampled_from(["", ".", ", it is red.", " The image shows no cat.", " - there is"]),
            st.sampled_from(["\n", "\r\n", "\n\n", "\nThe cat is red.\n"]),
        )
    )
)
def test_parse_answers_accepts_numbering_bullets_and_emphasis(lines):
    reply = "".join(
        f"{prefix}{emphasis}{word}{emphasis}{rest}{end}"
        for prefix, emphasis, word, rest, end in lines
    )
    assert parse_words(reply) == [line[2].lower() for line in lines]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("<think>\nYes, perhaps.\n</think>\nNo", [False]),
        ("Yes, perhaps.\n</think>\nNo", [False]),
        ("[THINK]\nYes, perhaps.\n[/THINK]No", [False]),
        ("◁think▷\nYes, perhaps.◁/think▷No", [False]),
        ("<think>\nNo, wait\nYes", []),
        ("<think></think>\nYes\n<think>\nNo", []),
    ],
)
def test_parse_answers_ignores_reasoning(reply, expected):
    assert parse_answers(reply) == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("no The image is blue.", False),
        ("It shows a cat.\n\nAnswer: **Yes**", True),
        ("Sorry.\nNo people can be identified.", None),
        ("Yes.\nNo.", None),
        ("", None),
    ],
)
def test_parse_single_answer_requires_one_unambiguous_answer(reply, expected):
    assert parse_single_answer(reply) is expected


def test_parse_answers_matches_sample_of_published_replies(shared_data):
    lines = (shared_data / "tiif-bench/expected/judge-replies.jsonl").read_bytes().splitlines()
    cases = [json.loads(line) for line in lines]
    assert [parse_words(case["model_output"]) for case in cases] == [c["model_pred"] for c in cases]


@pytest.mark.slow
def test_parse_answers_matches_all_published_replies(shared_data):
    with tarfile.open(shared_data / "tiif-bench/verdicts-qwenvl.tar.xz") as archive:
        cases = [json.load(archive.extractfile(m)) for m in archive if m.name.endswith(".json")]
    assert len(cases) == 13_504
    assert [case for case in cases if parse_words(case["model_output"]) != case["model_pred"]] == []
