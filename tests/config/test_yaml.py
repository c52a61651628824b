import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiif_ray.config.loader import load_job
from tiif_ray.config.yaml_reader import parse_yaml, read_yaml
from tiif_ray.config.yaml_writer import dump_yaml
from tiif_ray.errors import InputError
from tiif_ray.utils.booleans import coerce_booleans


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("aspect_ratio: 16:9", "16:9"),
        ("negative_prompt: no", "no"),
        ("mode: off", "off"),
        ("count: 010", 10),
        ("rate: 1e-4", 0.0001),
        ("version: 2027-01-04", "2027-01-04"),
        ("use_resolution_binning: no", False),
        ("do_sample: [Yes, OFF]", [True, False]),
        ('use_style: "no"', "no"),
    ],
)
def test_parse_yaml_reads_settings_as_yaml_1_2(text, expected):
    (value,) = parse_yaml(f"settings:\n  {text}\n", "job.yaml")["settings"].values()
    assert (value, type(value)) == (expected, type(expected))


def test_load_job_accepts_yes_and_no_for_boolean_fields(tmp_path):
    (path := tmp_path / "job.yaml").write_text(
        "suite: starter\nkeep_images: no\nmodels: [{name: no, preset: sana, compile: yes}]\n"
    )
    job, _ = load_job(path)
    assert (job.keep_images, job.models[0].name, job.models[0].compile) == (False, "no", True)


def test_coerce_booleans_converts_only_boolean_parameters():
    def generate(fast=True, tiled: "bool | None" = None, mode: "str | bool" = "", style=""): ...

    arguments = dict.fromkeys(("fast", "tiled", "mode", "style", "unknown"), "No")
    assert coerce_booleans(arguments, generate) == arguments | {"fast": False, "tiled": False}


def test_parse_yaml_applies_merge_keys_in_priority_order():
    text = "a: &a {x: 1, y: 1}\nb: &b {x: 2, z: 2}\nc: {y: 3, <<: [*a, *b]}"
    assert parse_yaml(text, "job.yaml")["c"] == {"x": 1, "y": 3, "z": 2}


INVALID_DOCUMENTS = {
    "empty": b"",
    "duplicate key": b"a: 1\na: 2\n",
    "duplicate key beside a merge": b"a: &a {x: 1}\nb: {<<: *a, y: 1, y: 2}\n",
    "tab indentation": b"a:\n\t- x\n",
    "cp1252": b"a: caf\xe9\n",
    "two documents": b"a: 1\n---\na: 2\n",
    "custom tag": b"a: !Ref x\n",
    "template": b"a: {{ x }}\n",
    "recursive alias": b"a: &a [*a, *a]\n",
    "deep nesting": b"a: " + b"[" * 500 + b"]" * 500,
    "large file": b"# padding\n" * 200_000,
    "repeated long string": b"a: &a " + b"x" * 20_000 + b"\nb: [" + b"*a," * 300 + b"]\n",
    "exponential merge": b"a0: &a0 {x: 1}\n"
    + b"".join(b"a%d: &a%d {<<: [%s]}\n" % (n + 1, n + 1, b"*a%d," % n * 9) for n in range(7)),
    "no digits": b"a: 0x_\n",
    "5,000 digits": b"a: " + b"9" * 5000,
    "65 bits": b"a: 18446744073709551616\n",
    "infinite": b"a: 1e999\n",
    "surrogate": b'a: "\\ud800"\n',
}


@pytest.mark.parametrize("name", INVALID_DOCUMENTS)
def test_read_yaml_rejects_invalid_document_with_short_message(tmp_path, name):
    (path := tmp_path / "job.yaml").write_bytes(INVALID_DOCUMENTS[name])
    with pytest.raises(InputError, match=r"job\.yaml") as error:
        read_yaml(path)
    assert len(str(error.value).removeprefix(str(path))) < 300


def test_load_job_applies_number_limits_to_mappings():
    with pytest.raises(InputError, match="64 bits"):
        load_job({"suite": "starter", "seed": 1 << 70, "models": [{"name": "m", "preset": "sana"}]})


TEXTS = st.text(st.characters(exclude_characters="\0", codec="utf-8")) | st.sampled_from(
    ["no", "On", "010", "1e3", "null", "<<", "a\n b\n", "2027-01-04", "a\nb", "="]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(1 << 63), 1 << 63) | st.floats(-1e30, 1e30) | TEXTS,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(TEXTS, children, max_size=3),
    max_leaves=8,
)


@given(VALUES)
def test_dump_yaml_round_trips(value):
    data = {"settings": {"use_x": value}}
    assert parse_yaml(dump_yaml(data), "job.yaml") == data
