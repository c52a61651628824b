import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tiif_ray.errors import InputError
from tiif_ray.suites import download
from tiif_ray.suites.loader import load_suite

SCRIPT = """
raise SystemExit("this file must never run")
raw_prompt = '''First: ##YNQuestions##'''
raw_prompt_1 = "Second: ##YNQuestions##"
raw_prompt_2 = "Third: ##YNQuestions##"
"""
TEMPLATES = tuple(f"{nth}: ##YNQuestions##" for nth in ("First", "Second", "Third"))


@pytest.fixture
def clone(shared_data, tmp_path):
    root = tmp_path / "TIIF-Bench"
    shutil.copytree(shared_data / "tiif-bench/data", root / "data", copy_function=shutil.copyfile)
    (root / "eval").mkdir()
    (root / "eval/eval_with_vlm.py").write_text(SCRIPT)
    return root


@pytest.fixture(autouse=True)
def mirror(tmp_path, monkeypatch):
    """Serve the clone on loopback. Statuses in `faults` are returned first."""

    class Handler(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=tmp_path / "TIIF-Bench")

        def do_GET(self):
            server.requests.append(self.path)
            if server.faults and "style_prompts" in self.path:
                return self.send_error(server.faults.pop())
            return super().do_GET()

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        server.requests, server.faults = [], []
        monkeypatch.setenv("TIIF_RAY_MIRROR", f"http://me:secret@127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def list_cached_files(cache):
    return sorted(path.name for path in cache.rglob("*") if path.is_file())


def test_fetch_downloads_splits_and_templates_once(cli, clone, mirror):
    mirror.faults.append(503)
    result = cli("suite", "fetch")
    assert result.code == 0
    assert "tiif:test: 2,538 prompts" in result.out

    mirror.requests.clear()
    assert load_suite("tiif:testmini") == load_suite(str(clone / "data/testmini_prompts"))
    assert download.load_official_templates() == TEMPLATES
    assert mirror.requests == []


def test_concurrent_first_loads_get_whole_suite(clone, cache):
    with ThreadPoolExecutor(3) as pool:
        suites = list(pool.map(load_suite, ["tiif:testmini"] * 3))
    assert [len(suite.prompts) for suite in suites] == [277] * 3
    assert list_cached_files(cache) == ["testmini.zip"]


def test_corrupt_cache_is_downloaded_again(clone):
    suite = load_suite("tiif:testmini")
    path = download.get_data_directory() / "testmini.zip"
    path.write_bytes(path.read_bytes().replace(b"frogs", b"toads"))
    assert load_suite("tiif:testmini") == suite


def test_checksum_mismatch_is_not_cached(cli, clone, cache):
    path = clone / "data/testmini_eval_prompts/numeracy_eval_prompts.jsonl"
    path.write_text(path.read_text().replace('"yes"', '"no"', 1))
    for arguments in ([], ["--from", clone]):
        result = cli("suite", "fetch", *arguments)
        assert result.code == 2
        assert "checksum" in result.err
    assert list_cached_files(cache) == []


def test_download_error_gives_offline_hint_without_password(cli):
    result = cli("suite", "fetch")
    assert result.code == 2
    assert "status 404" in result.err
    assert "--from PATH" in result.err
    assert "secret" not in result.err


@pytest.mark.parametrize("form", ["clone", "data", "zip", "gztar"])
def test_fetch_from_local_copy_makes_no_request(cli, clone, cache, mirror, form):
    source = {"clone": clone, "data": clone / "data"}.get(form)
    source = source or shutil.make_archive(clone.parent / "copy", form, clone.parent, clone.name)
    assert cli("suite", "fetch", "--from", source).code == 0
    assert list_cached_files(cache) == ["eval_with_vlm.py", "test.zip", "testmini.zip"]
    assert len(load_suite("tiif:testmini").prompts) == 277
    assert mirror.requests == []


def test_fetch_succeeds_without_templates(cli, clone):
    shutil.rmtree(clone / "eval")
    for arguments in (["--from", clone], []):
        result = cli("suite", "fetch", *arguments)
        assert result.code == 0
        assert "protocol: official" in result.err
    with pytest.raises(InputError, match=r"eval_with_vlm\.py"):
        download.load_official_templates()


def test_fetch_rejects_truncated_or_oversized_copy(cli, clone, tmp_path, monkeypatch):
    archive = shutil.make_archive(tmp_path / "copy", "gztar", clone / "data", "testmini_prompts")
    assert "is missing" in cli("suite", "fetch", "--from", archive).err
    (tmp_path / "cut.tgz").write_bytes((tmp_path / "copy.tar.gz").read_bytes()[:9000])
    assert "complete zip or tar" in cli("suite", "fetch", "--from", tmp_path / "cut.tgz").err
    monkeypatch.setattr(download, "MAX_FILE_BYTES", 100)
    assert "not TIIF-Bench's file" in cli("suite", "fetch", "--from", archive).err


def test_read_templates_rejects_script_without_three_templates(tmp_path):
    (tmp_path / "judge.py").write_text(SCRIPT.replace("raw_prompt_2", "other"))
    with pytest.raises(InputError, match="no string `raw_prompt_2`"):
        download.read_templates(tmp_path / "judge.py")
