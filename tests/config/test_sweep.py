import pickle
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiif_ray.config.models import ModelEntry
from tiif_ray.config.sweep import expand_sweep
from tiif_ray.config.yaml_reader import validate_config
from tiif_ray.errors import InputError


def parse_entry(data, base_directory=Path()):
    return validate_config(ModelEntry, data, "job.yaml", base_directory)


@pytest.fixture
def expand_entry(tmp_path):
    def expand(*paths, watching=False, overrides=None, **entry):
        for path in paths:
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).mkdir() if path.endswith("/") else (tmp_path / path).touch()
        config = validate_config(
            ModelEntry, {"name": "m", "preset": "sana", **entry}, "job.yaml", tmp_path
        )
        return expand_sweep([config], "job.yaml", overrides, watching=watching)

    return expand


def get_names(variants):
    return [variant.name for variant in variants]


def test_expand_sweep_orders_matches_naturally_and_ignores_other_files(expand_entry):
    other_files = ("run/latest", "run/train.log", "run/args.json", "run/.cache/", "run/tmp-step-9/")
    variants = expand_entry("run/step-1000/", "run/step-200/", *other_files, checkpoints="run/*")
    assert [(m.name, m.step) for m in variants] == [("m/step-200", 200), ("m/step-1000", 1000)]


@pytest.mark.parametrize(
    ("path", "pattern", "name", "step"),
    [
        ("checkpoint-500/lora/", "checkpoint-*/lora", "m/checkpoint-500", 500),
        ("checkpoint-500/lora/", "checkpoint-500/lora", "m", 500),
        ("epoch_1_step_500.pth", "*.pth", "m/epoch_1_step_500", 500),
        ("lr1/global_step30/", "*/global_step*", "m/lr1/global_step30", 30),
        ("a/b/iter-20k.safetensors", "**/iter-*", "m/a/b/iter-20k", 20_000),
        ("0007000.pt", "*.pt", "m/0007000", 7000),
        ("run[1]/final/", "run[1]/*", "m/final", None),
    ],
)
def test_expand_sweep_derives_name_and_step_from_path(expand_entry, path, pattern, name, step):
    assert [(m.name, m.step) for m in expand_entry(path, checkpoints=pattern)] == [(name, step)]


def test_expand_sweep_disambiguates_equal_checkpoint_names(expand_entry):
    variants = expand_entry("a/final/", "b/final/", checkpoints=["a/final", "b/final"])
    assert get_names(variants) == ["m/a/final", "m/b/final"]


def test_step_pattern_extracts_and_orders_steps(expand_entry):
    variants = expand_entry("a_u30/", "b_u4/", checkpoints="*_u*", step_pattern=r"_u(\d+)")
    assert [model.step for model in variants] == [4, 30]
    with pytest.raises(InputError, match="step_pattern"):
        expand_entry(checkpoints="*_u*", step_pattern=r"_x(\d+)")


def test_every_and_last_subsample_checkpoints(expand_entry):
    def get_steps(**subsampling):
        return [model.step for model in expand_entry(checkpoints="step-*", **subsampling)]

    expand_entry(*(f"step-{n}00/" for n in range(1, 11)))
    assert get_steps(every=3) == [300, 600, 900]
    assert get_steps(every_steps=500) == [500, 1000]
    assert get_steps(every=2, last=2) == [800, 1000]
    with pytest.raises(InputError, match="every"):
        get_steps(every=500)


def test_expand_sweep_deduplicates_links_to_matched_checkpoints(expand_entry, tmp_path):
    expand_entry("run/step-1/", "elsewhere/")
    (tmp_path / "run/latest").symlink_to("step-1")
    (tmp_path / "run/picked").symlink_to(tmp_path / "elsewhere")
    assert get_names(expand_entry(checkpoints="run/*")) == ["m/picked", "m/step-1"]


def test_ready_marker_filters_checkpoints(expand_entry):
    expand_entry("step-1/DONE", "step-2/", "step-3.pt", "step-3.pt.ok", "step-4.pt")
    assert get_names(expand_entry(checkpoints="step-?", ready="DONE")) == ["m/step-1"]
    assert get_names(expand_entry(checkpoints="step-*.pt*", ready=".ok")) == ["m/step-3"]


def test_expand_sweep_rejects_unmatched_pattern_unless_watching(expand_entry):
    with pytest.raises(InputError, match=r"^job.yaml: models\[0\].checkpoints"):
        expand_entry(checkpoints="runs/new/step-*")
    assert expand_entry(checkpoints="runs/new/step-*", watching=True) == []


def test_expand_sweep_merges_settings_under_either_alias(expand_entry):
    (model,) = expand_entry(
        settings={"steps": 9, "guidance": 1, "size": "512x768"},
        overrides={"guidance_scale": 2, "height": 256},
        grid={"guidance": [3]},
    )
    assert model.name == "m/guidance=3"
    assert model.settings == {
        "num_inference_steps": 9,
        "guidance_scale": 3,
        "width": 512,
        "height": 256,
    }


@given(
    st.lists(st.none() | st.text() | st.integers() | st.floats(0, 9), min_size=1, unique_by=repr)
)
def test_grid_values_get_distinct_path_safe_names(values):
    variants = get_names(
        expand_sweep(
            [parse_entry({"name": "m", "preset": "sana", "grid": {"x": values}})], "job.yaml"
        )
    )
    assert len(variants) == len(values)
    assert all(name.count("/") == 1 and name.isprintable() and len(name) < 60 for name in variants)


def test_grid_values_with_equal_text_get_distinct_names(expand_entry):
    assert len(expand_entry(grid={"x": [None, "", "none", 1, "1", True, "true"]})) == 7


def test_expand_sweep_rejects_huge_grid_without_building_it(expand_entry):
    with pytest.raises(InputError, match="1,000,000,000,000 models"):
        expand_entry(grid={axis: list(range(100)) for axis in "abcdef"})
    with pytest.raises(InputError, match="10,000 models"):
        expand_entry(grid={axis: list(range(100)) for axis in "ab"})


@pytest.mark.parametrize(
    ("entry", "expected_detail"),
    [
        ({"preset": "sana1.5"}, "Did you mean 'sana-1.5'"),
        ({"preset": "sana", "name": "../up"}, "name"),
        ({"backend": "difusers"}, "Did you mean 'diffusers'"),
        ({}, "preset"),
        ({"images": "out", "grid": {"steps": [1]}}, "grid"),
        ({"preset": "sana", "base_url": "http://localhost"}, "base_url"),
        ({"preset": "sana", "last": 3}, "last"),
        ({"preset": "sana", "grid": {"steps": [1, 1]}}, "steps"),
        ({"preset": "sana", "checkpoints": "a*", "step_pattern": "x"}, "step_pattern"),
        ({"backend": "openai"}, "model"),
        ({"backend": "bfl", "model": "m", "base_url": "http://me:pw@localhost"}, "base_url"),
    ],
)
def test_model_entry_error_names_invalid_key(tmp_path, entry, expected_detail):
    with pytest.raises(InputError, match=expected_detail):
        validate_config(ModelEntry, {"name": "m", **entry}, "job.yaml", tmp_path)


def test_model_entry_resolves_paths_and_round_trips(tmp_path):
    (tmp_path / "run.py").touch()
    data = {"name": 7, "command": "python run.py --to=./out -v", "checkpoints": "a/b/step-*"}
    entry = validate_config(ModelEntry, data, "job.yaml", tmp_path)
    assert entry.command == ("python", f"{tmp_path}/run.py", f"--to={tmp_path}/out", "-v")
    assert entry.checkpoints == (f"{tmp_path}/a/b/step-*",)
    assert parse_entry(entry.model_dump(mode="json", exclude_unset=True)) == entry
    assert pickle.loads(pickle.dumps(entry)) == entry
    assert parse_entry({"name": "m", "backend": "openai", "model": "image-1"}).model == "image-1"


def test_expand_sweep_keeps_secret_grid_values_out_of_names_and_axes(expand_entry):
    variants = expand_entry(grid={"api_key": ["first-secret", "second-secret"]})
    assert [variant.settings["api_key"] for variant in variants] == [
        "first-secret",
        "second-secret",
    ]
    assert len(set(get_names(variants))) == 2
    assert "secret" not in repr([(variant.name, variant.axes) for variant in variants])
