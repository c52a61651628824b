"""Show-o (github.com/showlab/Show-o), through the classes that its inference_t2i.py uses.

Its argument is a file of the repository's configs/. The repository must be listed under `code:`.
"""

from __future__ import annotations

import sys
from typing import Any

import tiif_adapter
import torch
from models import MAGVITv2, Showo, get_mask_chedule
from omegaconf import OmegaConf
from training.prompting_utils import UniversalPrompting, create_attention_mask_predict_next
from transformers import AutoTokenizer

_MARKERS = ("soi", "eoi", "sov", "eov", "t2i", "mmu", "t2v", "v2v", "lvg")
_FRAMING_TOKENS = 3  # The task, the start of the text and its end.


class Adapter:
    def __init__(self, config_file: str) -> None:
        self.config = OmegaConf.load(config_file)
        self.shape = self.config.model.showo
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = AutoTokenizer.from_pretrained(
            self.shape.llm_model_path, padding_side="left"
        )
        self.prompting = UniversalPrompting(
            self.tokenizer,
            max_text_len=self.config.dataset.preprocessing.max_seq_length,
            special_tokens=tuple(f"<|{marker}|>" for marker in _MARKERS),
        )
        decoder = MAGVITv2.from_pretrained(self.config.model.vq_model.vq_model_name)
        self.decoder = decoder.to(self.device).eval()
        self.model: Any = None

    def load(self, checkpoint: str) -> None:
        self.model = None
        model, report = Showo.from_pretrained(checkpoint, output_loading_info=True)
        wrong = [*report["missing_keys"], *report["unexpected_keys"]]
        if wrong:
            raise ValueError(f"{len(wrong)} keys are missing or unexpected, such as {wrong[0]}")
        self.model = model.to(self.device).eval()

    def generate(self, prompts: list[str], seeds: list[int], settings: dict[str, Any]) -> list[Any]:
        settings = tiif_adapter.with_defaults(settings, guidance_scale=5, steps=50, temperature=1.0)
        # One at a time, since Show-o draws for a whole batch from one generator.
        with torch.no_grad():
            return [self._one(prompt, seeds[row], settings) for row, prompt in enumerate(prompts)]

    def _one(self, prompt: str, seed: int, settings: dict[str, Any]) -> dict[str, Any]:
        masked = torch.full(
            (1, self.shape.num_vq_tokens), self.model.config.mask_token_id, device=self.device
        )
        guided = settings["guidance_scale"] > 0
        texts = [prompt, ""] if guided else [prompt]
        rows = [self.prompting(([text], masked), "t2i_gen")[0] for text in texts]
        markers = {
            f"{name}_id": int(self.prompting.sptids_dict[f"<|{name}|>"])
            for name in ("pad", "soi", "eoi")
        }
        mask = create_attention_mask_predict_next(torch.cat(rows), rm_pad_in_image=True, **markers)
        torch.manual_seed(seed)
        tokens = self.model.t2i_generate(
            input_ids=rows[0],
            uncond_input_ids=rows[1] if guided else None,
            attention_mask=mask,
            guidance_scale=settings["guidance_scale"],
            temperature=settings["temperature"],
            timesteps=settings["steps"],
            noise_schedule=get_mask_chedule("cosine"),
            config=self.config,
        )
        image = self.decoder.decode_code(tokens.clamp(0, self.shape.codebook_size - 1))[0]
        pixels = ((image.clamp(-1, 1) + 1) * 127.5).to(torch.uint8).permute(1, 2, 0)
        length = len(self.tokenizer(prompt).input_ids) + _FRAMING_TOKENS
        cut = length > self.prompting.max_text_len
        return {"image": pixels.cpu().numpy(), "truncated": ["phi"] if cut else []}


if __name__ == "__main__":
    adapter = Adapter(*sys.argv[1:])
    tiif_adapter.serve(adapter.generate, adapter.load)
