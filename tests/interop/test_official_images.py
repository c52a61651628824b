import logging
import os
from pathlib import Path

import pytest

from tiif_ray.errors import InputError
from tiif_ray.interop.official.images import scan_images
from tiif_ray.suites.items import Items
from tiif_ray.suites.official import COUNTS
from tiif_ray.suites.subset import select_subset
from tiif_ray.suites.suite import Prompt, Question, Suite


def make_suite(counts, name="own"):
    prompts = (
        Prompt(prompt_type, index, {"short": "x"}, (Question("?"),))
        for prompt_type, count in counts.items()
        for index in range(count)
    )
    return Suite(name, tuple(prompts))


SUITE = make_suite({"style": 3})


def write_files(directory, *names, prompt_type="style"):
    parent = directory / prompt_type / "mj" / "short_description"
    parent.mkdir(parents=True, exist_ok=True)
    for name in names:
        (parent / name).write_bytes(b"x")
    return parent


def scan_names(directory, items=None, full_suite=SUITE):
    files = scan_images(str(directory), "mj", items or Items(full_suite), full_suite)
    return [file and Path(file.location).name for file in files]


@pytest.fixture(autouse=True)
def captured_log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tiif_ray"), "handlers", [caplog.handler])
    return caplog


def test_scan_images_accepts_name_variants_and_ignores_system_files(tmp_path, captured_log):
    write_files(tmp_path, "0.PNG", "01.jpg", "2.webp", ".DS_Store", "._0.png", "Thumbs.db")
    (tmp_path / "notes.txt").touch()
    assert scan_names(tmp_path) == ["0.PNG", "01.jpg", "2.webp"]
    assert captured_log.text == ""


def test_scan_images_logs_missing_and_unmatched_files(tmp_path, captured_log):
    write_files(tmp_path, "0.png", "2.png", "7.png", "1 (1).png")
    write_files(tmp_path, "0.png", prompt_type="stlye")
    assert scan_names(tmp_path) == ["0.png", None, "2.png"]
    assert "missing: style/mj/short_description/1.png" in captured_log.text
    for name in ("7.png", "1 (1).png", "stlye/mj"):
        assert name in captured_log.text


def test_scan_images_treats_broken_link_as_missing(tmp_path):
    (write_files(tmp_path, "0.png", "2.png") / "1.png").symlink_to("gone")
    assert scan_names(tmp_path) == ["0.png", None, "2.png"]


def test_scan_images_rejects_two_files_for_one_index(tmp_path):
    write_files(tmp_path, "0.png", "00.jpg")
    with pytest.raises(InputError, match=r"/00\.jpg and style/mj/short_description/0\.png"):
        scan_names(tmp_path)


def test_scan_images_finds_additional_samples(tmp_path):
    write_files(tmp_path, "0.png", "0_1.png", "1_1.png")
    assert scan_names(tmp_path, Items(SUITE, samples=2))[:4] == [
        "0.png",
        "0_1.png",
        None,
        "1_1.png",
    ]


def test_scan_images_selects_subset_without_warning(tmp_path, captured_log):
    full_suite = make_suite({"style": 30})
    write_files(tmp_path, *(f"{n}.png" for n in range(30)))
    subset = select_subset(full_suite, count=2)
    assert scan_names(tmp_path, Items(subset), full_suite) == [
        f"{p.index}.png" for p in subset.prompts
    ]
    assert captured_log.text == ""


@pytest.mark.parametrize(
    ("indices", "expected_detail"), [(range(1, 4), "numbered from 1"), (range(30), "another suite")]
)
def test_scan_images_rejects_wrong_numbering(tmp_path, indices, expected_detail):
    write_files(tmp_path, *(f"{n}.png" for n in indices))
    with pytest.raises(InputError, match=expected_detail):
        scan_names(tmp_path)


def test_scan_images_rejects_testmini_images_for_test(tmp_path):
    for prompt_type, count in COUNTS["testmini"].items():
        write_files(tmp_path, *(f"{n}.png" for n in range(count)), prompt_type=prompt_type)
    with pytest.raises(InputError, match="tiif:testmini"):
        scan_names(tmp_path, full_suite=make_suite(COUNTS["test"], "tiif:test"))


def test_scan_images_rejects_empty_directory_and_unknown_model(tmp_path):
    with pytest.raises(InputError, match=r"such as style/mj/short_description/0\.png"):
        scan_names(tmp_path / "nowhere")
    write_files(tmp_path, "0.png")
    with pytest.raises(InputError, match="Did you mean 'mj'"):
        scan_images(str(tmp_path), "mj7", Items(SUITE), SUITE)


def test_scan_images_changes_fingerprint_of_replaced_file(tmp_path):
    parent = write_files(tmp_path, "0.png", "1.png")
    before, old = scan_images(str(tmp_path), "mj", Items(SUITE), SUITE), (parent / "0.png").stat()
    while (parent / "0.png").stat().st_ctime_ns == old.st_ctime_ns:
        (parent / "0.png").write_bytes(b"y")
        os.utime(parent / "0.png", ns=(old.st_atime_ns, old.st_mtime_ns))
    after = scan_images(str(tmp_path), "mj", Items(SUITE), SUITE)
    assert (after[0] == before[0], after[1] == before[1]) == (False, True)
