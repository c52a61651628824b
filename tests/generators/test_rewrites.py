import json

import pytest

from tests.support.generation import parse_model_entry
from tiif_ray.errors import InputError
from tiif_ray.generators.rewrites import get_rewritten_prompts
from tiif_ray.suites.items import Items
from tiif_ray.suites.suite import Prompt, Question, Suite

TEXTS = {"short": "a café", "long": "a long café "}
ITEMS = Items(Suite("s", (Prompt("t", 0, TEXTS, (Question("Is it?"),)),)), samples=2)
LINES = [
    json.dumps({"prompt": text, "rewrite": f"{length}\u2028!"}, ensure_ascii=False)
    for length, text in TEXTS.items()
]


def read_rewrites(tmp_path, data):
    (tmp_path / "r.jsonl").write_bytes(data)
    return get_rewritten_prompts(
        parse_model_entry({"name": "m", "preset": "sana", "rewrites": tmp_path / "r.jsonl"}), ITEMS
    )


@pytest.mark.parametrize(("encoding", "line_ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n")])
def test_each_item_gets_the_rewrite_of_its_text(tmp_path, encoding, line_ending):
    expected = ["short\u2028!"] * 2 + ["long\u2028!"] * 2
    assert read_rewrites(tmp_path, line_ending.join(LINES).encode(encoding)) == expected


@pytest.mark.parametrize(
    ("data", "pattern"),
    [
        (LINES[0].encode(), "2 of 4 items have no rewrite, such as t/long/0"),
        (f'{LINES[0]}\n{{"prompt": "x"}}'.encode(), "line 2: expected"),
        (f"{LINES[0]}\n{LINES[0].replace('short', 'other')}".encode(), "line 2: a second rewrite"),
        ("\n".join(LINES).encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_file_error_names_its_location(tmp_path, data, pattern):
    with pytest.raises(InputError, match=pattern):
        read_rewrites(tmp_path, data)


def test_prompt_matches_despite_unicode_form_and_spaces(tmp_path):
    data = "\n".join(LINES).replace("a café", "a\u00a0cafe\u0301").encode()
    assert read_rewrites(tmp_path, data)[0] == "short\u2028!"
