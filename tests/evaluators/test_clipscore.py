import pytest
import torch
import transformers

from tests.support import tiny_llms
from tests.support.images import create_input, render_shape, run_evaluator
from tiif_ray.config.evaluators import ClipScoreConfig
from tiif_ray.errors import InputError
from tiif_ray.evaluators.scorers.registry import create_scorer_spec
from tiif_ray.utils.images import decode_image


def test_clipscore_matches_published_formula(tmp_path):
    directory = tiny_llms.save_tiny_clip(tmp_path)
    model = transformers.CLIPModel.from_pretrained(directory)
    processor = transformers.CLIPProcessor.from_pretrained(directory)
    prompts = ("a red circle", "zzz", "42", "a very long prompt " * 40)
    cases = [
        (render_shape(color), prompt) for color in ("red", "blue", "black") for prompt in prompts
    ]
    cosines = []
    for image, prompt in cases:
        text = f"A photo depicts {prompt}"
        inputs = processor(
            decode_image(image.data), text, truncation=True, max_length=77, return_tensors="pt"
        )
        with torch.inference_mode():
            cosines.append(float(model(**inputs).logits_per_image / model.logit_scale.exp()))
    results = run_evaluator(
        create_scorer_spec(ClipScoreConfig(model=directory)),
        *((i, create_input(prompt=p)) for i, p in cases),
    )
    assert min(cosines) < 0 < max(cosines)
    assert [r.value for r in results] == pytest.approx([2.5 * max(c, 0) for c in cosines], abs=1e-5)


def test_clipscore_rejects_other_architectures(tmp_path):
    with pytest.raises(InputError, match="CLIP"):
        run_evaluator(
            create_scorer_spec(ClipScoreConfig(model=tiny_llms.save_tiny_llama(tmp_path)))
        )
