from pathlib import Path

import pytest

from tests.support.s3 import start_s3_server
from tests.support.suite_layouts import write_images, write_lines
from tiif_ray.errors import InputError
from tiif_ray.interop.official.images import scan_images
from tiif_ray.suites.image_directory import ImageDirectory
from tiif_ray.suites.importers import import_suite
from tiif_ray.suites.items import Items
from tiif_ray.suites.loader import load_suite
from tiif_ray.utils.filesystem import write_file


def match_images(directory, suite=None):
    """Return (prompt text, relative file name) for each item."""
    suite = load_suite(str(suite or directory))
    items = Items(suite, ImageDirectory(str(directory)).count_samples(suite) or 1)
    files = scan_images(str(directory), "model", items, suite)
    return [
        (item.text, file and Path(file.location).relative_to(directory).as_posix())
        for item, file in zip(items.rows, files, strict=True)
    ]


@pytest.fixture
def prompt_file(tmp_path):
    return write_lines(tmp_path / "prompts.txt", ["a cat", "a dog", "a fox"])


@pytest.mark.parametrize(
    ("file_name", "rows"),
    [
        ("metadata.csv", ["file_name,prompt", "z.png,a cat", "sub/a.png,a dog"]),
        ("metadata.csv", ["\ufeffText;File Name", "a cat;./z.png", "a dog;sub\\a.png", ";"]),
        (
            "metadata.jsonl",
            [
                {"file_name": "z.png", "prompt": "a cat", "seed": 1},
                {"file_name": "sub/a.png", "prompt": "a dog"},
            ],
        ),
    ],
)
def test_metadata_matches_files_to_prompts(tmp_path, file_name, rows):
    metadata = write_lines(write_images(tmp_path, "z.png", "sub/a.png") / file_name, rows)
    expected = [("a cat", "z.png"), ("a dog", "sub/a.png")]
    assert match_images(tmp_path) == match_images(tmp_path, metadata) == expected


@pytest.mark.parametrize(("captions", "prompt_count"), [("abab", 2), ("abaa", 4)])
def test_metadata_with_repeated_prompts_uses_every_image_once(tmp_path, captions, prompt_count):
    expected = [(caption, f"{index}.png") for index, caption in enumerate(captions)]
    write_images(tmp_path, *(name for _, name in expected))
    write_lines(tmp_path / "metadata.csv", ["prompt,file_name", *map(",".join, expected)])
    assert sorted(match_images(tmp_path)) == sorted(expected)
    assert len(load_suite(str(tmp_path)).prompts) == prompt_count


def test_metadata_matches_another_suite_by_text(tmp_path, prompt_file):
    directory = write_images(tmp_path / "images", "0.png", "1.png")
    rows = ["file_name,prompt", "0.png,a  fox", "1.png,a cat", "absent.png,a dog"]
    write_lines(directory / "metadata.csv", rows)
    expected = [("a cat", "1.png"), ("a dog", None), ("a fox", "0.png")]
    assert match_images(directory, prompt_file) == expected


@pytest.mark.parametrize("rows", [["file_name,seed", "0.png,1"], ["image,prompt", "0.png,a cat"]])
def test_metadata_without_required_column_is_rejected(tmp_path, rows):
    write_lines(write_images(tmp_path, "0.png") / "metadata.csv", rows)
    with pytest.raises(InputError, match="file_name"):
        match_images(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ["0.png", "1.jpg", "02.webp"],
        ["img_00001_.png", "img_00002_.png", "img_00003_.png"],
        ["A cat.png", "a_dog.png", "a fox._000002.png"],
    ],
)
def test_flat_directory_matches_suite_by_number_or_name(tmp_path, prompt_file, names):
    directory = write_images(tmp_path / "images", *names)
    assert [name for _, name in match_images(directory, prompt_file)] == names


@pytest.mark.parametrize(
    "names", [["1.png", "2.png"], ["0.png", "3.png"], ["a0.png", "b1.png"], ["cover.png"]]
)
def test_flat_directory_with_ambiguous_names_is_rejected(tmp_path, prompt_file, names):
    with pytest.raises(InputError, match=r"metadata\.csv"):
        match_images(write_images(tmp_path / "images", *names), prompt_file)


def test_geneval_layout_gives_its_suite_and_samples(tmp_path):
    rows = [
        {"tag": "single_object", "prompt": f"a {noun}", "include": [{"class": noun, "count": 1}]}
        for noun in ("cat", "dog")
    ]
    directory = tmp_path / "images"
    for index, row in enumerate(rows):
        write_lines(directory / f"{index:05}/metadata.jsonl", [row])
        write_images(directory / f"{index:05}", "samples/0000.png", "samples/0001.png", "grid.png")
    imported = import_suite("geneval", write_lines(tmp_path / "g", rows), tmp_path / "g.jsonl")

    assert load_suite(str(directory)) == imported
    assert match_images(directory)[1:3] == [
        ("a cat", "00000/samples/0001.png"),
        ("a dog", "00001/samples/0000.png"),
    ]


def test_compbench_layout_gives_its_suite_and_separates_categories(tmp_path):
    text = "a red cup and a blue bowl"
    names = [f"{c}/samples/{text}_{index:06}.png" for c in ("color", "complex") for index in (0, 1)]
    suite = load_suite(str(write_images(tmp_path, *names)))

    assert suite.rule == "product"
    assert [(p.type, len(p.questions)) for p in suite.prompts] == [("color", 2), ("complex", 1)]
    assert match_images(tmp_path) == [(text, name) for name in names]


def test_published_compbench_samples_match_imported_suite(shared_data, tmp_path):
    directory = shared_data / "other-benchmarks/compbench"
    import_suite("compbench", directory, tmp_path / "suite.jsonl")
    matches = [pair for pair in match_images(directory, tmp_path / "suite.jsonl") if pair[1]]
    assert len({name for _, name in matches}) == 3  # The fourth sample's prompt is in no split.
    assert all(name.startswith(f"samples/{text}_") for text, name in matches)


def test_scan_images_reads_both_layouts_from_s3(prompt_file):
    suite = load_suite(str(prompt_file))
    with start_s3_server() as bucket:
        write_file(f"{bucket}/flat/metadata.csv", b"file_name,prompt\nx.png,a dog\n")
        locations = [f"{bucket}/flat/x.png", f"{bucket}/tiif/general/mj/short_description/1.png"]
        for directory, location in zip(("flat", "tiif"), locations, strict=True):
            write_file(location, b"x")
            files = scan_images(f"{bucket}/{directory}", "mj", Items(suite), suite)
            assert [file and file.location for file in files] == [None, location, None]
