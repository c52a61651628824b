import json
import shutil
import tarfile
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.factories import (
    create_random_model,
    create_suite_results,
    extract_published_verdicts,
    write_verdicts,
)
from tiif_ray import InputError, Results
from tiif_ray.config.leaderboard_judge import LEADERBOARD_MODEL
from tiif_ray.interop import published_verdicts
from tiif_ray.interop.leaderboard import add_leaderboard
from tiif_ray.interop.published_verdicts import (
    UPSTREAM_DIRECTORY,
    fetch_published_verdicts,
    load_published_verdicts,
)
from tiif_ray.suites import download
from tiif_ray.suites.loader import load_suite

JUDGE = {"model": LEADERBOARD_MODEL, "protocol": "official", "temperature": 1.0}


@pytest.fixture
def testmini(shared_data):
    return load_suite(str(shared_data / "tiif-bench/data/testmini_prompts"))


@pytest.fixture(autouse=True)
def server_url(tmp_path, monkeypatch):
    """Serve `tmp_path` on loopback, in place of GitHub's archive."""

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(download, "ARCHIVE_URL", f"{url}/repository.tar")
        monkeypatch.delenv("TIIF_RAY_MIRROR", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield url
        server.shutdown()


def link_clone(shared_data, root):
    (root / UPSTREAM_DIRECTORY).parent.mkdir(parents=True)
    (root / UPSTREAM_DIRECTORY).symlink_to(extract_published_verdicts(shared_data))
    return root


def test_leaderboard_ranks_and_tests_models_among_25_published(cli, shared_data, tmp_path):
    fetch_published_verdicts(link_clone(shared_data, tmp_path / "clone"))
    rows = json.loads((shared_data / "tiif-bench/expected/testmini-in-test.json").read_text())
    for path in (extract_published_verdicts(shared_data) / "sd3").glob("*/*/*.json"):
        prompt_type, length = path.parts[-3:-1]
        directory = tmp_path / "verdicts/copy" / prompt_type / length
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory / f"{rows[prompt_type].index(int(path.stem))}.json")
    result = cli(
        "score", tmp_path / "verdicts", "--leaderboard", "--judge", "tiif-leaderboard", "--json"
    )
    scores = json.loads(result.out)
    assert (result.code, len(scores["ranking"])) == (0, 26)
    tests = scores["models"]["copy"]["versus_published"]
    assert len(tests) == 25
    assert (tests["published/sd3"]["difference"], tests["published/sd3"]["p"]) == (0, 1)
    assert tests["published/sd1_5"]["significant"] and not tests["published/sd35"]["significant"]
    expected = json.loads((shared_data / "tiif-bench/expected/scores-qwenvl.json").read_text())
    for name, model in expected["models"].items():
        actual = scores["models"][f"published/{name}"]["overall"]
        assert actual == pytest.approx(model["overall"], abs=1e-4)


def test_leaderboard_supports_samples_and_scorers(shared_data, testmini):
    fetch_published_verdicts(extract_published_verdicts(shared_data))
    models = {"m": lambda item: create_random_model(0.5)(item) | {"rating:clip": 0.3}}
    results = create_suite_results(
        testmini, models, samples=2, scorers={"clip": "CLIP"}, provenance={"judge": JUDGE}
    )
    scores = Results(add_leaderboard([results])).scores
    model = scores["models"]["published/sd3"]
    assert scores["complete"] and model["complete"]
    assert model["overall"]["short"] == pytest.approx(0.6479, abs=1e-4)


@pytest.mark.parametrize(
    ("judge_changes", "suite_changes", "fix"),
    [
        ({"protocol": "per-question"}, {}, "judge: tiif-leaderboard"),
        ({"model": "Qwen/Qwen2.5-VL-7B-Instruct"}, {}, "judge: tiif-leaderboard"),
        ({}, {"name": "tiif:test"}, "suite: tiif:testmini"),
        ({}, {"name": "tiif:testmini (subset: 50)"}, "subset: null"),
    ],
)
def test_leaderboard_rejects_other_setup_with_job_change(
    testmini, judge_changes, suite_changes, fix
):
    suite = replace(testmini, **suite_changes)
    results = create_suite_results(suite, {}, provenance={"judge": JUDGE | judge_changes})
    with pytest.raises(InputError) as error:
        add_leaderboard([results])
    assert str(error.value).splitlines()[1:] == [f"  {fix}"]


def test_leaderboard_rejects_verdict_files_of_unnamed_judge(cli, testmini, tmp_path):
    write_verdicts(tmp_path, testmini, {"m": create_random_model(0.5)})
    result = cli("score", tmp_path, "--leaderboard")
    assert result.code == 2 and "--judge tiif-leaderboard" in result.err


def test_fetch_rejects_modified_verdicts(shared_data, tmp_path, cache):
    shutil.copytree(extract_published_verdicts(shared_data) / "sd3", tmp_path / "eval_results/sd3")
    with pytest.raises(InputError, match="checksum"):
        fetch_published_verdicts(tmp_path)
    assert not list(cache.rglob("*.gz"))


@pytest.mark.slow
def test_corrupt_cache_is_downloaded_from_repository_archive(shared_data, tmp_path):
    verdicts = extract_published_verdicts(shared_data)
    with tarfile.open(tmp_path / "repository.tar", "w") as archive:
        archive.add(verdicts, f"TIIF-Bench-3aae750/{UPSTREAM_DIRECTORY}")
        archive.add(verdicts / "sd1_5", "TIIF-Bench-3aae750/eval-results/other_judge/sd3")
    download.write_cache_file(published_verdicts.CACHE_FILE, b"truncated")
    assert sum(len(model.files) for model in load_published_verdicts().values()) == 13_504
    (tmp_path / "repository.tar").unlink()
    assert len(load_published_verdicts()["sd3"].files) == 554


@pytest.mark.soak
def test_verdicts_are_downloaded_from_mirror(shared_data, tmp_path, server_url, monkeypatch):
    link_clone(shared_data, tmp_path)
    monkeypatch.setenv("TIIF_RAY_MIRROR", server_url)
    assert sum(len(model.files) for model in load_published_verdicts().values()) == 13_504
