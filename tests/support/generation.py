"""Create specs from a model entry and generate their images, as the engine does."""

import dataclasses

import numpy as np
from pydantic import TypeAdapter

from tiif_ray.config.models import ModelEntry
from tiif_ray.config.sweep import expand_sweep
from tiif_ray.generators.registry import create_generator_spec

PROMPTS = ["a red cat", "a blue dog under the green table"]
SEEDS = [11, 12]


def parse_model_entry(data, **context):
    return TypeAdapter(ModelEntry).validate_python(data, context=context)


def create_specs(**entry):
    entry = {key: str(v) if hasattr(v, "exists") else v for key, v in entry.items()}
    specs = map(
        create_generator_spec, expand_sweep([parse_model_entry({"name": "m", **entry})], "job.yaml")
    )
    return [
        dataclasses.replace(
            r,
            content_token=" ".join(source.compute_fingerprint() for source in r.artifacts.values()),
        )
        for r in specs
    ]


def create_spec(**entry):
    (spec,) = create_specs(**entry)
    return spec


def generate_pixels(runner, spec, prompts=PROMPTS, seeds=SEEDS):
    pictures = runner.generate(spec, prompts, seeds, expected_count=len(prompts))
    return np.stack([np.asarray(picture.image) for picture in pictures])


def generate_reference_pixels(pipe, prompts=PROMPTS, seeds=SEEDS, **settings):
    """Return what diffusers generates for one prompt at a time."""
    import torch

    return np.stack(
        [
            pipe(prompt=prompt, generator=torch.Generator().manual_seed(seed), **settings).images[0]
            for prompt, seed in zip(prompts, seeds, strict=True)
        ]
    )


def are_pixels_close(first, second):
    """Allow for rounding: in float32, no pixel differs by more than one level in 255."""
    return first.shape == second.shape and np.abs(first.astype(int) - second).max() <= 1
