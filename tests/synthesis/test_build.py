import hashlib
import itertools
import json
import re
from collections import Counter

import pytest

from tests.support import fake_llm, tiny_llms
from tests.support.fake_llm import PADDING, create_handler, get_prompt, get_stage
from tests.support.mock_openai_server import create_completion, create_error, run_mock_server
from tiif_ray.config.yaml_reader import read_yaml
from tiif_ray.config.yaml_writer import dump_yaml
from tiif_ray.suites.loader import load_suite
from tiif_ray.suites.taxonomy import TYPES
from tiif_ray.synthesis.config import fill_template, read_meta_prompts
from tiif_ray.synthesis.stemming import contains_concept

USER_PROMPTS = [
    'A red kettle beside a sign saying "Hot Tea".',
    "Three ducks under a wooden bridge.",
]


@pytest.fixture
def build(cli, tmp_path):
    """Run a build. The result also has the summary, the recorded requests and the suite."""

    def run(handler=None, *arguments, files=None, **settings):
        for name, lines in (files or {}).items():
            (tmp_path / name).write_text("\n".join(lines))
        with run_mock_server(handler or create_handler()) as server:
            llm = {"backend": "openai", "model": "writer", "base_url": server.url}
            spec = {"llm": {**llm, "identity": "scripted", "retries": 0}, "count": 1, **settings}
            (tmp_path / "mine.yaml").write_text(dump_yaml(spec))
            result = cli("suite", "build", tmp_path / "mine.yaml", "--json", *arguments)
        result.requests = server.requests
        result.summary = json.loads(result.out or "{}")
        result.suite = load_suite(result.summary["out"]) if result.summary.get("out") else None
        return result

    return run


def build_user_prompts(build, handler=None, lines=USER_PROMPTS, **settings):
    return build(handler, files={"own.txt": lines}, prompts="own.txt", **settings)


def test_build_covers_39_types_with_balanced_answers(build, cli, tmp_path):
    result = build(
        None,
        "--official",
        tmp_path / "data",
        files={"d.txt": USER_PROMPTS},
        designer="d.txt",
        attempts=5,
    )
    assert result.code == 0
    assert {prompt.type for prompt in result.suite.prompts} == set(TYPES)
    answers = [q.expected for prompt in result.suite.prompts for q in prompt.questions]
    assert 0.45 < sum(answers) / len(answers) < 0.55
    assert result.suite.meta["written_by"] == {
        "backend": "openai",
        "model": "writer",
        "served": ["served-1"],
    }
    assert "Model-written" in result.suite.notes[0]
    assert all(
        request.body["response_format"]["json_schema"]["strict"] for request in result.requests
    )

    exported = load_suite(str(tmp_path / "data" / "mine_prompts"))
    rows = [
        {(p.type, p.texts["long"], p.questions) for p in s.prompts}
        for s in (exported, result.suite)
    ]
    assert rows[0] == rows[1]


def test_meta_prompts_are_distinct_and_examples_valid():
    meta = read_meta_prompts(None)
    assert len({value.ask for value in meta.types.values()}) == 36 + 2
    for value in meta.types.values():
        example = fill_template(value.example, meta.samples)
        assert all(
            contains_concept(example, meta.samples[slot]) for slot in value.slots if slot != "word"
        )


def test_build_sets_text_targets_and_cycles_styles(build):
    suite = build(types=["text", "style"], count=10).suite
    for prompt in (p for p in suite.prompts if p.type == "text"):
        assert prompt.targets and all(
            f'"{t}"' in text for t in prompt.targets for text in prompt.texts.values()
        )
        for question in prompt.questions:
            assert (question.text.split("'")[1] in prompt.targets) == question.expected
    styles = {q.text for p in suite.prompts if p.type == "style" for q in p.questions if q.expected}
    assert len(styles) == 10


def test_contrasts_swap_colors_and_reverse_relations(build):
    def question(request):
        value, noun, relation = re.match(
            r"Here is a (\w+) (\w+) (.+) a \w+ \w+", get_prompt(request)
        ).groups()
        questions = {
            value: f"Is the {noun} {value}?",
            get_prompt(request)[8:]: f"Is it {relation} the rest?",
        }
        return {
            "concepts": [{"concept": c, "question": q, "contrast": q} for c, q in questions.items()]
        }

    pools = ["color: [red, blue]", "2d: [to the left of]", "object: [cup, hat]"]
    ask = "Show a {color_a} {object_a} {2d} a {color_b} {object_b}. Be brief."
    meta = [json.dumps({"types": {"color+2d": {"ask": ask, "example": "An example."}}})]
    files = {"pools.yaml": pools, "meta.yaml": meta}
    result = build(
        create_handler(question=question),
        files=files,
        pools="pools.yaml",
        meta_prompts="meta.yaml",
        types="color+2d",
    )
    [prompt] = result.suite.prompts
    colour, noun = prompt.texts["short"].split()[3:5]
    assert {q.text for q in prompt.questions if not q.expected} == {
        f"Is the {noun} {'blue' if colour == 'red' else 'red'}?",
        "Is it to the right of the rest?",
    }


def test_user_prompts_skip_composition(build):
    result = build_user_prompts(build)
    assert {get_stage(request) for request in result.requests} == {"question", "verify", "lengthen"}
    assert [prompt.texts["short"] for prompt in result.suite.prompts] == USER_PROMPTS
    assert [prompt.targets for prompt in result.suite.prompts] == [("Hot Tea",), ()]


@pytest.mark.parametrize(
    ("transform", "reason"),
    [
        (lambda text: text.replace("red", "blue") + PADDING, "a concept was lost"),
        (lambda text: text.replace("Hot Tea", "Hot tea") + PADDING, "the quoted words changed"),
        (lambda text: text, "hardly longer"),
    ],
)
def test_expand_prompt_retries_then_drops_invalid_text(build, transform, reason):
    result = build_user_prompts(
        build,
        create_handler(lengthen=lambda request: {"long": transform(get_prompt(request))}),
        USER_PROMPTS[:1],
    )
    assert result.summary["rejected"] == {f"long: {reason}": 3}
    assert (result.code, result.suite) == (1, None)


def test_client_retries_malformed_json_and_parses_code_fence(build):
    request_counter = itertools.count()

    def lengthen(request):
        text = json.dumps(fake_llm.expand_prompt(request))
        return create_completion(f"```json\n{text}\n```" if next(request_counter) else text[:30])

    result = build_user_prompts(build, create_handler(lengthen=lengthen), USER_PROMPTS[:1])
    assert result.summary["rejected"] == {"long: malformed or cut short": 1}
    assert len(result.suite.prompts) == 1


def test_verification_drops_unclear_questions(build):
    def verify(request):
        lines = zip(
            request.text.splitlines()[1:],
            fake_llm.verify_questions(request)["answers"],
            strict=True,
        )
        return {"answers": ["unclear" if q.endswith(" not wooden?") else a for q, a in lines]}

    [prompt] = build_user_prompts(
        build, create_handler(verify=verify), USER_PROMPTS[1:]
    ).suite.prompts
    texts = {question.text for question in prompt.questions}
    assert "Is there a ghost, not bridge?" in texts and "Is there a ghost, not wooden?" not in texts


def test_compose_prompt_rejects_missing_concept(build):
    result = build(
        create_handler(compose=lambda request: {"prompt": "A nice view."}), types="numeracy"
    )
    assert result.summary["rejected"] == {"prompt: a concept is missing": 3}


def test_deduplicator_drops_duplicates_and_off_limits(build):
    [starter_prompt] = (p.texts["short"] for p in load_suite("starter").prompts[:1])
    lines = [*USER_PROMPTS, "three duck under the wooden bridge", starter_prompt.upper()]
    result = build_user_prompts(build, lines=lines, off_limits="starter")
    assert [prompt.texts["short"] for prompt in result.suite.prompts] == USER_PROMPTS
    assert result.summary["rejected"] == {"prompt: a near-duplicate": 1, "prompt: off limits": 1}


@pytest.mark.slow
def test_deduplicator_with_encoder_drops_paraphrase(build):
    lines = [*USER_PROMPTS, "Beneath a timber bridge are three ducks."]
    result = build_user_prompts(
        build, lines=lines, encoder="sentence-transformers/all-MiniLM-L6-v2"
    )
    assert [prompt.texts["short"] for prompt in result.suite.prompts] == USER_PROMPTS


def test_pools_use_sources_and_theme(build, tmp_path):
    def extract(request):
        return fake_llm.extract_pools(request) | {"shape": ["round", "square", "oval", "flat"]}

    lines = ["A red cup.", "A green hat.", "A blue bell.", "A pink kite."]
    result = build(
        create_handler(extract=extract), files={"old.txt": lines}, sources="old.txt",
        theme="kitchens", types="color+2d", count=5,
    )  # fmt: skip
    pools = read_yaml(tmp_path / "mine.found-pools.yaml")
    assert sorted(pools["color"]) == ["blue", "green", "pink", "red"] and "shape" not in pools
    for prompt in result.suite.prompts:
        words = prompt.texts["short"].rstrip(".").split()
        assert (
            words[3] in pools["color"] and words[-1] in fake_llm.list_theme_concepts(None)["object"]
        )
    assert all(
        "kitchens" in request.text for request in result.requests if get_stage(request) == "compose"
    )


def test_build_resumes_without_repeating_calls(build, tmp_path):
    settings = {"types": ["numeracy", "text", "color+3d"], "count": 2}
    uninterrupted = build(**settings, out="whole.jsonl", name="mine")
    request_counter, handler = itertools.count(), create_handler()
    stopped = build(
        lambda request: handler(request) if next(request_counter) < 9 else create_error(402),
        **settings,
    )
    assert stopped.code == 1
    with (tmp_path / "mine.calls").open("ab") as cache_file:
        cache_file.write(b'\n["cut sho')
    resumed = build(**settings)
    assert len(resumed.requests) == len(uninterrupted.requests) - 9
    assert resumed.suite == uninterrupted.suite
    assert build(**settings).requests == []
    assert build(**settings, seed=1).suite.prompts != uninterrupted.suite.prompts


def test_build_omits_temperature_when_model_rejects_it(build):
    def handle(request):
        if request.body.get("temperature", 1) != 1:
            message = "Unsupported value: 'temperature' does not support 0.5 with this model."
            return create_error(400, message, param="temperature", code="unsupported_value")
        return create_handler()(request)

    result = build_user_prompts(build, handle)
    assert (result.code, result.summary["usage"]["failed"]) == (0, 0)
    assert [prompt.texts["short"] for prompt in result.suite.prompts] == USER_PROMPTS


def test_call_cache_keys_match_format_1(build, tmp_path):
    """The digest is of the keys that the first release writes for this spec: every schema."""
    result = build(
        files={"old.txt": ["A red cup."]}, sources="old.txt", theme="kitchens",
        types=["color+2d", "text"],
    )  # fmt: skip
    keys = [json.loads(line)[0] for line in (tmp_path / "mine.calls").read_text().split("\n")[1:]]
    schemas = [r.body["response_format"]["json_schema"]["schema"] for r in result.requests]
    assert {schema["title"] for schema in schemas} == {
        *("Pools", "Theme", "_Short", "_Lettered", "_Concepts", "Answers", "_Long")
    }
    assert (
        hashlib.sha256("".join(sorted(keys)).encode()).hexdigest()[:32]
        == "21beeb5e5f088b2c205a8db2b0bf24b3"
    )


def test_build_exits_1_after_failed_call(build):
    def lengthen(request):
        return create_error(500) if "ducks" in request.text else fake_llm.expand_prompt(request)

    result = build_user_prompts(build, create_handler(lengthen=lengthen))
    assert (result.code, len(result.suite.prompts), result.summary["usage"]["failed"]) == (1, 1, 3)


@pytest.mark.parametrize(
    ("settings", "expected_name"),
    [
        ({"types": "colour+2d"}, "'color+2d'"),
        ({"them": "kitchens"}, "'theme'"),
        ({"designer": "absent.txt"}, "absent.txt"),
        ({"off_limits": "absent"}, "absent"),
        ({"out": "meta.yaml"}, "meta.yaml"),
        ({"meta_prompts": "meta.yaml"}, "'color'"),
    ],
)
def test_build_rejects_bad_input_before_any_call(build, settings, expected_name):
    result = build(
        files={"meta.yaml": ["types: {mine: {ask: '{colour}', example: x}}"]}, **settings
    )
    assert (result.code, result.requests) == (2, [])
    assert expected_name in result.err


@pytest.mark.slow
def test_build_writes_no_suite_from_random_model(build, tmp_path):
    llm = {"backend": "transformers", "model": tiny_llms.save_tiny_llama(tmp_path / "llama")}
    result = build(llm=llm, types="numeracy", attempts=2)
    assert (result.code, result.suite) == (1, None)
    assert Counter(result.summary["rejected"]).total() == result.summary["usage"]["calls"] == 2
