"""Train the demo's text-to-image model: coloured shapes and a few words, 64 pixels square.

    python -m scripts.train_demo tiif_ray/demo/checkpoints

The result is a stock StableDiffusionPipeline, saved at three steps. The autoencoder is
trained first; the text encoder and the U-Net then learn together, with a tenth of the captions
blanked so that classifier-free guidance works.
"""

import copy
import json
import random
import sys
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from torch.nn.functional import l1_loss, mse_loss
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from scripts.demo_scenes import COLORS, IMAGE_SIZE, SHAPES, WORDS, Scene, render_scene

EXAMPLE_COUNT = 24_000
AUTOENCODER_STEPS = 2_500
CHECKPOINT_STEPS = (100, 1_000, 10_000)
MAX_TOKENS = 28

LONG_TEMPLATES = (
    "a simple flat drawing on a plain white background that shows {}",
    "on an empty white page there is nothing but {}, drawn in a clean style",
)


def sample_example(rng: random.Random) -> tuple[str, Image.Image]:
    """Return a random caption and its image."""
    first, second = zip(rng.sample(list(COLORS), 2), rng.sample(SHAPES, 2), strict=True)
    offset = rng.randint(-5, 5), rng.randint(-5, 5)
    objects = {"single": (first,), "row": (first, first), "column": (first, second), "word": ()}
    [layout] = rng.choices(list(objects), weights=(3, 2, 5, 2))
    radius = rng.randint(70, 90) if layout == "single" else 0
    scene = Scene(layout, objects[layout], rng.choice(WORDS) if layout == "word" else "")
    template = rng.choice(LONG_TEMPLATES) if rng.random() < 0.5 else "{}"
    return template.format(scene.caption), render_scene(scene, offset, radius)


def train_tokenizer(captions: list[str]) -> CLIPTokenizer:
    bpe = Tokenizer(models.BPE(end_of_word_suffix="</w>"))
    bpe.pre_tokenizer = pre_tokenizers.Whitespace()
    bpe.train_from_iterator(
        [caption.lower() for caption in captions],
        trainers.BpeTrainer(end_of_word_suffix="</w>", show_progress=False),
    )
    learned = json.loads(bpe.to_str())["model"]
    tokens = [*sorted(learned["vocab"]), "<|startoftext|>", "<|endoftext|>"]
    return CLIPTokenizer(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=[tuple(pair) for pair in learned["merges"]],
        model_max_length=MAX_TOKENS,
    )


def create_optimizer(
    parameters: list[torch.nn.Parameter], steps: int
) -> tuple[torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]:
    optimizer = torch.optim.AdamW(parameters, weight_decay=0.0, fused=True)
    return optimizer, torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 2e-3, total_steps=steps, pct_start=0.05
    )


def normalize_pixels(pixels: torch.Tensor) -> torch.Tensor:
    return pixels.float() / 127.5 - 1


def train_autoencoder(pixels: torch.Tensor) -> tuple[AutoencoderKL, torch.Tensor]:
    """Return the autoencoder, and every image's latents at unit scale."""
    vae = AutoencoderKL(
        block_out_channels=(16, 16, 24, 32),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        norm_num_groups=4,
        mid_block_add_attention=False,
        sample_size=IMAGE_SIZE,
    ).to(memory_format=torch.channels_last)
    optimizer, lr_scheduler = create_optimizer(list(vae.parameters()), AUTOENCODER_STEPS)
    for step in range(AUTOENCODER_STEPS):
        batch = normalize_pixels(pixels[torch.randint(len(pixels), (8,))])
        latents = vae.encode(batch).latent_dist.mean
        # Noise makes the decoder robust to the denoiser's errors; the penalty keeps latents small.
        decoded = vae.decode(latents + 0.1 * torch.randn_like(latents)).sample
        loss = mse_loss(decoded, batch) + 0.2 * l1_loss(decoded, batch)
        optimizer.zero_grad()
        (loss + 2e-3 * latents.square().mean()).backward()
        torch.nn.utils.clip_grad_norm_(vae.parameters(), 1.0)
        optimizer.step()
        lr_scheduler.step()
        if step % 250 == 0:
            print(f"autoencoder {step}: {loss.item():.4f}", flush=True)
    with torch.no_grad():
        latents = torch.cat(
            [vae.encode(normalize_pixels(chunk)).latent_dist.mean for chunk in pixels.split(500)]
        )
    vae.register_to_config(scaling_factor=1 / latents.std().item())
    return vae.to(memory_format=torch.contiguous_format), latents * vae.config.scaling_factor


def create_pipeline(vae: AutoencoderKL, tokenizer: CLIPTokenizer) -> StableDiffusionPipeline:
    text = CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=48,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=MAX_TOKENS,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    unet = UNet2DConditionModel(
        sample_size=IMAGE_SIZE // 8,
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=48,
        attention_head_dim=2,
        norm_num_groups=8,
        addition_embed_type="text",
        addition_embed_type_num_heads=4,
    )
    scheduler = DDIMScheduler(
        beta_schedule="squaredcos_cap_v2",
        prediction_type="v_prediction",
        timestep_spacing="trailing",
        clip_sample=False,
        steps_offset=1,
    )
    return StableDiffusionPipeline(
        vae, CLIPTextModel(text), tokenizer, unet, scheduler, None, None, None, False
    )


def train_denoiser(
    pipeline: StableDiffusionPipeline,
    captions: list[str],
    latents: torch.Tensor,
    output_directory: Path,
) -> None:
    tokens = pipeline.tokenizer(
        [*captions, ""], padding="max_length", return_tensors="pt"
    ).input_ids
    parameters = [*pipeline.unet.parameters(), *pipeline.text_encoder.parameters()]
    optimizer, lr_scheduler = create_optimizer(parameters, CHECKPOINT_STEPS[-1])
    for step in range(1, CHECKPOINT_STEPS[-1] + 1):
        rows = torch.randint(len(latents), (48,))
        clean, noise = latents[rows], torch.randn_like(latents[rows])
        # Mostly high noise, where only the caption can tell what to generate.
        timesteps = (torch.rand(len(rows)).sqrt() * 1000).long().clamp(max=999)
        text = pipeline.text_encoder(tokens[torch.where(torch.rand(len(rows)) < 0.1, -1, rows)])[0]
        predicted = pipeline.unet(
            pipeline.scheduler.add_noise(clean, noise, timesteps), timesteps, text
        ).sample
        loss = mse_loss(predicted, pipeline.scheduler.get_velocity(clean, noise, timesteps))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        lr_scheduler.step()
        if step % 250 == 0:
            print(f"denoiser {step}: {loss.item():.4f}", flush=True)
        if step in CHECKPOINT_STEPS:
            copy.deepcopy(pipeline).to(torch.float16).save_pretrained(
                output_directory / f"step-{step}"
            )


def main(output_directory: Path) -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    captions, images = zip(*(sample_example(rng) for _ in range(EXAMPLE_COUNT)), strict=True)
    pixels = torch.from_numpy(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2)
    tokenizer = train_tokenizer(list(captions))
    vae, latents = train_autoencoder(pixels)
    train_denoiser(create_pipeline(vae, tokenizer), list(captions), latents, output_directory)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
