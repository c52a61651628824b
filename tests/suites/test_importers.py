import json
from collections import Counter

import pytest

from tests.support.suite_layouts import write_lines
from tiif_ray.suites.loader import load_suite

DPG = """\
item_id,text,keywords,proposition_id,dependency,category_broad,tuple,question_natural_language
cat7,"A red cat, on a mat",,1,0,entity,"entity - whole (cat)",Is there a cat?
cat7,"A red cat, on a mat",,3,0,entity,"entity - whole (mat)",Is there a mat?
cat7,"A red cat, on a mat",,4,"1, 3",relation,"relation (cat, mat)",Is the cat on the mat?
12,A dog,,1,9,entity,"entity - whole (dog)",Is there a dog?
"""


@pytest.fixture
def import_benchmark(cli, tmp_path):
    def run(benchmark, path):
        result = cli("suite", "import", benchmark, path, "-o", tmp_path / "out.jsonl")
        assert result.code == 0, result.err
        suite = load_suite(str(tmp_path / "out.jsonl"))
        assert suite.name.endswith("(approximation)")
        assert "approximation" in suite.notes[0]
        return suite

    return run


def get_questions(suite, text):
    prompt = next(prompt for prompt in suite.prompts if prompt.texts["short"] == text)
    return [question.text for question in prompt.questions]


def test_import_geneval_creates_question_for_each_detector_check(import_benchmark, shared_data):
    source = shared_data / "other-benchmarks/geneval"
    suite = import_benchmark("geneval", source)
    rows = map(json.loads, (source / "evaluation_metadata.jsonl").read_text().splitlines())

    assert suite.rule == "all-or-nothing"
    assert [(p.meta["line"], p.meta["metadata"]) for p in suite.prompts] == list(enumerate(rows))
    assert len({prompt.type for prompt in suite.prompts}) == 6
    assert get_questions(suite, "a photo of four knifes") == [
        "Are there exactly four knives in the image?"
    ]
    assert get_questions(suite, "a photo of a purple pizza")[1] == "Is the pizza purple?"
    position = get_questions(suite, "a photo of a train right of a dining table")
    assert position[2] == "Is the train to the right of the dining table?"


def test_import_geneval_expects_no_for_exclusion(import_benchmark, tmp_path):
    row = {"tag": "own", "prompt": "skis", "include": [{"class": "skis", "count": 1}]}
    row["exclude"] = [{"class": "apple", "count": 1}]
    questions = (
        import_benchmark("geneval", write_lines(tmp_path / "g.jsonl", [row])).prompts[0].questions
    )
    assert [(question.text, question.expected) for question in questions] == [
        ("Is there a pair of skis in the image?", True),
        ("Is there an apple in the image?", False),
    ]


def test_import_compbench_creates_question_for_each_phrase(import_benchmark, shared_data):
    suite = import_benchmark("compbench", shared_data / "other-benchmarks/compbench")
    assert suite.rule == "product"
    assert list(Counter(prompt.type for prompt in suite.prompts).values()) == [300] * 8
    assert get_questions(suite, "a green bench and a blue bowl") == [
        "Does the image show a green bench?",
        "Does the image show a blue bowl?",
    ]
    assert get_questions(suite, "two helicopters, one rabbit and two turtles")[1:] == [
        "Is there exactly one rabbit in the image?",
        "Are there exactly two turtles in the image?",
    ]
    assert len(get_questions(suite, "A black and white cat sits in a white sink.")) == 1


def test_import_genai_bench_keeps_tagged_prompts_and_skills(import_benchmark, shared_data):
    suite = import_benchmark(
        "genai-bench", shared_data / "other-benchmarks/genai-bench/genai_image.json"
    )
    assert suite.rule == "vqascore"
    assert Counter(prompt.type for prompt in suite.prompts) == {"basic": 722, "advanced": 871}
    assert sum("counting" in prompt.meta["skills"] for prompt in suite.prompts) == 340
    first = suite.prompts[0]
    assert first.questions[0].text == f'Does this figure show "{first.texts["short"]}"?'
    assert "7 prompts" in suite.notes[1]


def test_import_dpg_keeps_first_row_and_maps_ids_to_indices(import_benchmark, tmp_path):
    (tmp_path / "dpg_bench.csv").write_text(f"\ufeff{DPG},,,,,,,\n", newline="\r\n")
    suite = import_benchmark("dpg", tmp_path)
    cat, dog = suite.prompts

    assert suite.rule == "dependencies"
    assert (cat.texts["short"], cat.meta) == ("A red cat, on a mat", {"item_id": "cat7"})
    assert [question.parents for question in cat.questions] == [(), (), (0, 1)]
    assert dog.questions[0].parents == ()
    assert "12 (1)" in suite.notes[1]


@pytest.mark.parametrize(
    ("benchmark", "text", "expected_detail"),
    [
        ("dpg", DPG.replace("item_id", "id"), "item_id"),
        ("dpg", DPG.replace(",3,0,", ",1,0,"), "line 3"),
        ("dpg", DPG.replace("A dog", "A dog, wet"), "line 5"),
        ("dpg", DPG.replace("12,", "../12,"), "line 5: item_id"),
        ("geneval", '{"prompt": "a cat"}', "line 1: tag"),
        ("geneval", "", "no prompts"),
        ("genai-bench", '{"00000": {"prompt": "a cat"}}', "genai_skills.json"),
        ("compbench", "a cat", "numeracy"),
    ],
)
def test_import_rejects_invalid_data_without_writing(
    cli, tmp_path, benchmark, text, expected_detail
):
    (tmp_path / "data").write_text(text)
    result = cli("suite", "import", benchmark, tmp_path / "data", "-o", tmp_path / "out.jsonl")
    assert result.code == 2
    assert expected_detail in result.err
    assert not (tmp_path / "out.jsonl").exists()


def test_import_does_not_overwrite_source(cli, tmp_path):
    (path := tmp_path / "dpg_bench.csv").write_text(DPG)
    assert cli("suite", "import", "dpg", tmp_path, "-o", path).code == 2
    assert path.read_text() == DPG
