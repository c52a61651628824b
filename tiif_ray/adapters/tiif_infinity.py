"""Infinity (github.com/FoundationVision/Infinity), through its tools/run_infinity.py.

Its arguments are that script's own. The repository must be listed under `code:`.
"""

from __future__ import annotations

import argparse
import sys
from typing import Any

import tiif_adapter
import torch
from tools import run_infinity

# What the repository's scripts/infer.sh passes for the 2B model. Later arguments win.
_ARGUMENTS = "--pn=1M --vae_type=32 --add_lvl_embeding_only_first_block=1 --model_path="
_MAX_TOKENS = 512


class Adapter:
    def __init__(self, argv: list[str]) -> None:
        parser = argparse.ArgumentParser()
        run_infinity.add_common_arguments(parser)
        self.args = parser.parse_args([*_ARGUMENTS.split(), *argv])
        self.tokenizer, self.encoder = run_infinity.load_tokenizer(self.args.text_encoder_ckpt)
        self.vae = run_infinity.load_visual_tokenizer(self.args)
        self.model: Any = None

    def load(self, checkpoint: str) -> None:
        state = torch.load(checkpoint, map_location="cpu", weights_only=True)
        if self.model is None:
            self.args.model_path = checkpoint
            self.model = run_infinity.load_transformer(self.vae, self.args)
        # Infinity's own loader only prints what does not fit.
        report = self.model.load_state_dict(state, strict=False)
        trained = dict(self.model.named_parameters())
        wrong = [key for key in report.missing_keys if key in trained] + report.unexpected_keys
        if wrong:
            raise ValueError(f"{len(wrong)} keys are missing or unexpected, such as {wrong[0]}")

    def generate(self, prompts: list[str], seeds: list[int], settings: dict[str, Any]) -> list[Any]:
        settings = tiif_adapter.with_defaults(settings, cfg=4.0, tau=0.5, negative_prompt="")
        return [self._one(prompt, seeds[row], settings) for row, prompt in enumerate(prompts)]

    def _one(self, prompt: str, seed: int, settings: dict[str, Any]) -> dict[str, Any]:
        args = self.args
        scales = run_infinity.dynamic_resolution_h_w[args.h_div_w_template][args.pn]["scales"]
        with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
            bgr = run_infinity.gen_one_img(
                self.model,
                self.vae,
                self.tokenizer,
                self.encoder,
                prompt,
                g_seed=seed,
                gt_leak=0,
                cfg_list=settings["cfg"],
                tau_list=settings["tau"],
                negative_prompt=settings["negative_prompt"],
                scale_schedule=[(1, height, width) for _, height, width in scales],
                cfg_insertion_layer=[args.cfg_insertion_layer],
                vae_type=args.vae_type,
                sampling_per_bits=args.sampling_per_bits,
                enable_positive_prompt=args.enable_positive_prompt,
            )
        cut = len(self.tokenizer(prompt).input_ids) > _MAX_TOKENS
        return {"image": bgr.flip(2).cpu().numpy(), "truncated": ["t5"] if cut else []}


if __name__ == "__main__":
    adapter = Adapter(sys.argv[1:])
    tiif_adapter.serve(adapter.generate, adapter.load)
