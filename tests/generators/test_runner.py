from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.generation import create_spec, create_specs, generate_pixels
from tests.support.generator_plugins import SolidGenerator
from tiif_ray.errors import CorruptImageError, ItemError, ModelError, WorkerError
from tiif_ray.generators.plugin import PluginBackend

PLUGIN = "tests.support.generator_plugins:SolidGenerator"


@pytest.fixture(autouse=True)
def calls():
    SolidGenerator.calls.clear()
    return SolidGenerator.calls


def generate_levels(runner, spec, seeds):
    return list(generate_pixels(runner, spec, ["a"] * len(seeds), seeds)[:, 0, 0, 0])


def test_plugin_is_created_once_and_loads_each_checkpoint_once(runner, calls, tmp_path):
    for step in (1, 2):
        (tmp_path / f"step-{step}").write_text(str(step))
    grid = {"mood": ["calm", "wild"]}
    for spec in create_specs(backend=PLUGIN, checkpoints=tmp_path / "step-*", grid=grid):
        generate_pixels(runner, spec)
    generate_pixels(runner, create_spec(backend=PLUGIN))
    events = [call if isinstance(call, str) else call[1].get("mood") for call in calls]
    assert events == [
        "created",
        "loaded 1",
        "calm",
        "wild",
        "loaded 2",
        "calm",
        "wild",
        "closed",
        "created",
        None,
    ]


def test_unloadable_checkpoint_fails_only_its_model(runner, tmp_path):
    (tmp_path / "step-1").write_text("garbage")
    (tmp_path / "step-2").write_text("2")
    corrupt_spec, valid_spec = create_specs(backend=PLUGIN, checkpoints=tmp_path / "step-*")
    with pytest.raises(ModelError, match=r"step-1: ValueError.*garbage"):
        generate_pixels(runner, corrupt_spec)
    assert generate_levels(runner, valid_spec, [5]) == [5]


def test_out_of_memory_halves_batch_size_persistently(runner, calls):
    spec, seeds = create_spec(backend=PLUGIN, options={"max_batch_size": 3}), list(range(1, 9))
    assert generate_levels(runner, spec, seeds) == generate_levels(runner, spec, seeds) == seeds
    assert [len(call[0]) for call in calls[1:]] == [2] * 8
    assert runner.get_details()["batch_size"] == 2


def test_out_of_memory_at_batch_size_one_raises_model_error(runner):
    with pytest.raises(ModelError, match="offload"):
        generate_pixels(runner, create_spec(backend=PLUGIN, options={"max_batch_size": 0}))


def test_cuda_error_raises_worker_error(runner):
    with pytest.raises(WorkerError):
        generate_pixels(runner, create_spec(backend=PLUGIN), ["assert"], [1])


def test_concurrent_calls_generate_on_one_thread(runner, calls):
    spec = create_spec(backend=PLUGIN)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda seed: generate_levels(runner, spec, [seed]), range(1, 30)))
    assert results == [[seed] for seed in range(1, 30)]
    assert len({call[2] for call in calls[1:]}) == 1


def test_generate_keeps_text_and_converts_black_image_to_refusal(runner):
    spec = create_spec(backend=PLUGIN, options={"output_type": "text"})
    black, grey = runner.generate(spec, ["a", "b"], [0, 9], expected_count=2)
    assert black.image is None and "blacked out" in black.refusal
    assert grey.refusal is None and grey.text == "reasoning"


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"output_type": "too few"}, "1 images for 2 prompts"),
        ({"output_type": "numbers"}, "int"),
        ({"colour": "red"}, "unexpected keyword argument 'colour'"),
    ],
)
def test_plugin_contract_violation_raises_model_error(runner, options, pattern):
    with pytest.raises(ModelError, match=pattern):
        generate_pixels(runner, create_spec(backend=PLUGIN, options=options))


def test_identity_covers_only_settings_that_change_the_image():
    def get_identity(**entry):
        return create_spec(backend=PLUGIN, **{"settings": {"scale": 4}, **entry}).identity

    assert get_identity(name="other", batch_size=2, gpus=2, memory_gb=9) == get_identity()
    assert get_identity(settings={"scale": 4.0, "prompt_prefix": ""}) == get_identity()
    assert get_identity(settings={"scale": 5}) != get_identity()
    assert get_identity(settings={"scale": 4, "prompt_prefix": "A photo: "}) != get_identity()
    assert get_identity(options={"output_type": "text"}) != get_identity()


def test_item_errors_leave_the_rest_of_the_batch_intact(runner):
    spec = create_spec(backend=PLUGIN, options={"output_type": "failures"})
    nan, corrupt, valid = runner.generate(spec, ["a"] * 3, [1, 2, 3], expected_count=3)
    assert (type(nan), type(corrupt)) == (ItemError, CorruptImageError)
    assert valid.image.getpixel((0, 0)) == (3, 3, 3)


def test_preferred_batch_size_is_capped_by_out_of_memory_limit(runner, monkeypatch):
    monkeypatch.setattr(PluginBackend, "get_preferred_batch_size", lambda _: 16, raising=False)
    spec = create_spec(backend=PLUGIN, options={"max_batch_size": 4})
    sizes = [runner.get_preferred_batch_size()]
    for image_count in (4, 8):
        generate_levels(runner, spec, [1] * image_count)
        sizes.append(runner.get_preferred_batch_size())
    assert sizes == [None, 16, 4]
