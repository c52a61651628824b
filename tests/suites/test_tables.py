import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiif_ray.errors import InputError
from tiif_ray.suites.jsonl import dump_suite, parse_suite
from tiif_ray.suites.loader import load_suite
from tiif_ray.suites.suite import Question
from tiif_ray.suites.vqascore import VQASCORE_NOTE
from tiif_ray.utils.text_io import iterate_table_rows

PROMPTS = ["a café, at night", '"OPEN" on a door']


@pytest.fixture
def load_text(tmp_path):
    def load(file_name, text, encoding="utf-8"):
        (tmp_path / file_name).write_bytes(text.encode(encoding))
        return load_suite(str(tmp_path / file_name))

    return load


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("p.txt", 'a café, at night\n"OPEN" on a door'),
        ("p.TXT", '\ufeffPrompt\r\n a café, at night \r\n\r\n"OPEN" on a door\r\n'),
        ("p.csv", 'prompt\n"a café, at night"\n"""OPEN"" on a door"\n'),
        ("p.csv", 'sep=;\rid;Prompt ;\r1;a café, at night;\r;;\r2;"""OPEN"" on a door";\r'),
        ("p.csv", 'My prompts,\n,\nid,caption\n1,"a café, at night"\n2, """OPEN"" on a door"\n'),
        ("p.tsv", 'Prompt\tNote\na café, at night\t\n"OPEN" on a door\tunquoted\n'),
        ("p.tsv", 'prompt\na café, at night\n"""OPEN"" on a door"\n'),
        ("p.txt", '```text\na\xa0café, at night\n"OPEN" on a door\n```\n'),
        ("p.jsonl", '{"prompt": "a café, at night"}\n{"short": "\\"OPEN\\" on a door"}\n'),
    ],
)
def test_load_suite_gives_bare_prompts_the_vqascore_question(load_text, file_name, text):
    suite = load_text(file_name, text)
    assert [prompt.texts for prompt in suite.prompts] == [{"short": text} for text in PROMPTS]
    assert suite.prompts[0].questions == (Question('Does this figure show "a café, at night"?'),)
    assert (suite.name, suite.rule, suite.notes) == ("p", "vqascore", (VQASCORE_NOTE,))
    assert parse_suite(dump_suite(suite), "stored") == suite


@pytest.mark.parametrize(
    "text",
    [
        "prompt,type,questions,answers\na cat,pets,A cat? | A dog?,yes|No\n",
        'prompt,category,questions,answers\na cat,pets,"A cat?\nA dog?","TRUE, FALSE"\n',
        "prompt,type,question,answer\na cat,Pets.,A cat?,yes\na cat,pets,A dog?,no\n",
        "prompt,type,Question 1,Question 2,Answer 2,Question 3\na cat,pets,A cat?,A dog?,no,\n",
        "prompt,type,questions,answers\na cat,pets,\"['A cat?', 'A dog?']\",\"['yes', 'no']\"\n",
    ],
)
def test_load_suite_reads_questions_from_table(load_text, text):
    suite = load_text("p.csv", text)
    (prompt,) = suite.prompts
    assert (prompt.type, suite.rule, suite.notes) == ("pets", "accuracy", ())
    assert prompt.questions == (Question("A cat?"), Question("A dog?", expected=False))


@pytest.mark.parametrize(
    ("text", "expected_detail"),
    [
        ("a cat\na dog\n", "'prompt'"),
        ("prompt\na cat\na dog, wet\n", "line 3"),
        ('prompt\n"a cat\na dog\n', "line 2"),
        ("prompt,prompt\na,b\n", "'prompt'"),
        ("id,prompt\n1,a cat\n2,\n", "line 3"),
        ("prompt,question\na cat,A cat?\na dog,\n", "line 3: questions"),
        ("prompt,qestions\na cat,A cat?\n", "'qestions'"),
        ("prompt,questions,answers\na cat,A cat?|A dog?,yes\n", "line 2"),
    ],
)
def test_load_suite_names_cause_for_ambiguous_table(load_text, text, expected_detail):
    with pytest.raises(InputError, match=expected_detail):
        load_text("p.csv", text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_load_suite_rejects_other_encodings(load_text, encoding):
    with pytest.raises(InputError, match="UTF-8"):
        load_text("p.txt", "a café\n", encoding)


@given(
    st.lists(st.tuples(*[st.text('ab ,;"\t\n|', min_size=1).map(lambda s: f"x{s}x")] * 2)),
    st.sampled_from(",;|"),
)
def test_iterate_table_rows_reads_what_csv_writer_wrote(rows, delimiter):
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter).writerows([("prompt", "note"), *rows])
    table = iterate_table_rows(stream.getvalue().encode(), "t.csv", ("prompt",))
    assert [tuple(cells.values()) for _, cells in table] == rows
