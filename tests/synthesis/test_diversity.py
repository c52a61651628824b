import json
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import tiny_llms
from tiif_ray.synthesis import diversity

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PROMPTS = [
    "A red cube on a table.",
    "A red cube sitting on a table.",
    "An astronaut riding a whale <img src=x onerror=alert(1)></script>",
    "Snow falls on a mountain village. " * 15,
]


@pytest.fixture
def prompt_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plain.txt").write_text("\ufeff" + "\r\n\r\n".join(PROMPTS))
    return "plain.txt"


@given(st.integers(2, 40), st.integers(1, 400), st.integers(0, 99))
def test_find_nearest_neighbors_matches_full_matrix(count, block_size, seed):
    vectors = np.random.default_rng(seed).normal(size=(count, 5))
    with mock.patch.object(diversity, "_BLOCK_SIZE", block_size):
        neighbors, cosines = diversity.find_nearest_neighbors(vectors)
    full_matrix = vectors @ vectors.T - 1e9 * np.eye(count)
    assert neighbors.tolist() == full_matrix.argmax(axis=1).tolist()
    assert cosines == pytest.approx(full_matrix.max(axis=1))


@pytest.mark.slow
def test_stats_reports_each_suite(cli, prompt_file, tmp_path):
    (tmp_path / "one.jsonl").write_text(
        json.dumps({"short": "A cat.", "questions": ["A cat?", {"text": "A dog?", "answer": "no"}]})
    )
    document = json.loads(
        cli("suite", "stats", prompt_file, "one.jsonl", "--encoder", MINILM, "--json").out
    )
    assert document["encoder"] == MINILM
    first, second = document["suites"]["plain"], document["suites"]["one"]
    assert (first["prompts"], first["unique"], first["beyond_77_tokens"]) == (4, 0.5, 0.25)
    assert (first["words"]["min"], first["words"]["max"], first["yes"]) == (6, 90, None)
    assert first["closest"][0]["prompts"] == PROMPTS[:2]
    assert (second["unique"], second["yes"], second["closest"]) == (1, 0.5, [])


@pytest.mark.slow
def test_stats_with_clip_writes_escaped_page(cli, prompt_file, tmp_path):
    tiny_llms.save_tiny_clip(tmp_path / "clip")
    result = cli("suite", "stats", prompt_file, "starter", "--encoder", "./clip")
    assert result.code == 0 and "./clip" in result.out and "starter" in result.out
    page = (tmp_path / "suite-stats.html").read_text()
    assert "<img src=x" not in page and "<script src" not in page
    data = json.loads(page.split('id="data">')[1].split("</script>")[0])
    assert {text for _, _, text in data[0][2]} == {prompt.strip()[:160] for prompt in PROMPTS}


def test_stats_rejects_missing_length(cli, prompt_file):
    result = cli("suite", "stats", prompt_file, "--length", "long", "--encoder", MINILM)
    assert result.code == 2 and "--length short" in result.err
