"""The shipped adapters, run against stubs with their repositories' signatures."""

import sys

import pytest
import torch

from tests.support.generation import create_spec, create_specs
from tiif_ray.errors import ModelError

pytestmark = pytest.mark.slow

INFINITY = {
    "tools/run_infinity.py": """
import types, torch
dynamic_resolution_h_w = {1.0: {"1M": {"scales": [(1, 1, 1), (2, 2, 2)]}}}

def add_common_arguments(parser):
    for name in ("pn", "model_path"):
        parser.add_argument("--" + name, required=True)
    for name in ("vae_path", "text_encoder_ckpt"):
        parser.add_argument("--" + name)
    for name in ("vae_type", "add_lvl_embeding_only_first_block", "cfg_insertion_layer",
                 "sampling_per_bits", "enable_positive_prompt"):
        parser.add_argument("--" + name, type=int, default=0)
    parser.add_argument("--h_div_w_template", type=float, default=1.0)

def load_tokenizer(t5_path=""):
    return lambda text: types.SimpleNamespace(input_ids=text.split()), None

def load_visual_tokenizer(args):
    assert args.vae_type == 32

def load_transformer(vae, args):
    return torch.nn.Linear(1, 1, bias=False)

def gen_one_img(model, vae, tokenizer, encoder, prompt, cfg_list=(), tau_list=(), g_seed=None,
                scale_schedule=None, cfg_insertion_layer=-5, vae_type=0, gt_leak=-1,
                negative_prompt="", sampling_per_bits=1, enable_positive_prompt=0):
    blue_green_red = [model.weight.item(), cfg_list, g_seed]
    return torch.tensor(blue_green_red).to(torch.uint8).expand(2, 4, 3)
"""
}

SHOW_O = {
    "omegaconf.py": """
import json, types
class OmegaConf:
    def load(path):
        return json.load(open(path), object_hook=lambda d: types.SimpleNamespace(**d))
""",
    "transformers.py": """
import types
class AutoTokenizer:
    def from_pretrained(name, padding_side):
        return lambda text: types.SimpleNamespace(input_ids=text.split())
""",
    "models.py": """
import types, torch
class MAGVITv2(torch.nn.Module):
    from_pretrained = classmethod(lambda cls, name: cls())
    def decode_code(self, tokens):
        return (tokens[:, :3, None, None] / 127.5 - 0.999).expand(1, 3, 2, 4)

class Showo(torch.nn.Module):
    config = types.SimpleNamespace(mask_token_id=999)
    @classmethod
    def from_pretrained(cls, path, output_loading_info):
        return cls(), {"missing_keys": [], "unexpected_keys": []}
    def t2i_generate(self, input_ids, uncond_input_ids, attention_mask, temperature, timesteps,
                     guidance_scale, noise_schedule, config):
        assert len(attention_mask) == 2 and (input_ids == 999).all()
        return torch.tensor([[torch.initial_seed(), timesteps, guidance_scale, 0]])

def get_mask_chedule(method):
    return method
""",
    "training/prompting_utils.py": """
class UniversalPrompting:
    def __init__(self, text_tokenizer, special_tokens, max_text_len):
        self.max_text_len = max_text_len + 1
        self.sptids_dict = dict.fromkeys([*special_tokens, "<|pad|>"], 0)
    def __call__(self, given, task):
        return given[1].clone(), None

def create_attention_mask_predict_next(sequence, pad_id, soi_id, eoi_id, rm_pad_in_image):
    return sequence
""",
    "config.json": """{"dataset": {"preprocessing": {"max_seq_length": 128}}, "model": {
        "vq_model": {"vq_model_name": "vq"},
        "showo": {"llm_model_path": "phi", "num_vq_tokens": 4, "codebook_size": 256}}}""",
}


def write_repository(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def test_infinity_swaps_checkpoints_and_converts_bgr_to_rgb(runner, tmp_path):
    for step, key in ((1, "weight"), (2, "weight"), (3, "other")):
        torch.save({key: torch.tensor([[10.0 * step]])}, tmp_path / f"step-{step}.pth")
    *valid_specs, mismatched_spec = create_specs(
        command=[sys.executable, "-m", "tiif_infinity"],
        code=write_repository(tmp_path / "Infinity", INFINITY),
        checkpoints=tmp_path / "*.pth",
        settings={"cfg": 3},
    )
    for spec in valid_specs:
        short, long = runner.generate(spec, ["a cat", "cat " * 600], [7, 8], expected_count=2)
        assert short.image.size == (4, 2)
        assert short.image.getpixel((0, 0)) == (7, 3, 10 * spec.model.step)
        assert (short.truncated, long.truncated) == ((), ("t5",))
    with pytest.raises(ModelError, match="missing or unexpected"):
        runner.generate(mismatched_spec, ["a cat"], [7], expected_count=1)


def test_show_o_seeds_each_image_and_rejects_unknown_setting(runner, tmp_path):
    code = write_repository(tmp_path, SHOW_O)
    command = [sys.executable, "-m", "tiif_showo", str(code / "config.json")]
    entry = {"command": command, "code": code, "model": code}
    spec = create_spec(**entry, settings={"steps": 18})
    short, long = runner.generate(spec, ["a cat", "cat " * 200], [7, 8], expected_count=2)
    assert [p.image.getpixel((3, 1)) for p in (short, long)] == [(7, 18, 5), (8, 18, 5)]
    assert (short.truncated, long.truncated) == ((), ("phi",))
    with pytest.raises(RuntimeError, match="unknown setting stpes"):
        runner.generate(
            create_spec(**entry, settings={"stpes": 1}), ["a cat"], [7], expected_count=1
        )
