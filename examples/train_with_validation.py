r"""Fine-tune a pipeline's UNet with accelerate, and validate the live model as it trains.

    tiif-ray demo
    accelerate launch examples/train_with_validation.py \
        runs/demo/checkpoints/step-10000 runs/demo/shapes.jsonl

The training data is one red circle: the point is the call to `evaluate_model`.
"""

import argparse
import json

import numpy as np
import torch
from accelerate import Accelerator
from diffusers import DiffusionPipeline
from PIL import Image, ImageDraw

import tiif_ray

JUDGE = {
    "backend": "transformers",
    "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "processor": {"do_image_splitting": False},
}
SETTINGS = {"num_inference_steps": 10, "guidance_scale": 3, "width": 64, "height": 64}


def compute_loss(pipeline, unet):
    image = Image.new("RGB", (64, 64), "white")
    ImageDraw.Draw(image).ellipse((12, 12, 52, 52), fill="red")
    pixels = (
        torch.tensor(np.array(image), device=pipeline.device).permute(2, 0, 1)[None] / 127.5 - 1
    )
    with torch.no_grad():
        latents = (
            pipeline.vae.encode(pixels).latent_dist.sample() * pipeline.vae.config.scaling_factor
        )
        text, _ = pipeline.encode_prompt("a red circle", pipeline.device, 1, False)
    scheduler, noise = pipeline.scheduler, torch.randn_like(latents)
    timesteps = torch.randint(scheduler.config.num_train_timesteps, (1,), device=pipeline.device)
    prediction = unet(scheduler.add_noise(latents, noise, timesteps), timesteps, text).sample
    is_velocity = scheduler.config.prediction_type == "v_prediction"
    target = scheduler.get_velocity(latents, noise, timesteps) if is_velocity else noise
    return torch.nn.functional.mse_loss(prediction, target)


def train(pipeline, step_count, validate):
    """Call `validate(step)` after each step. Returns the losses."""
    accelerator = Accelerator()
    pipeline.to(accelerator.device)
    optimizer = torch.optim.AdamW(pipeline.unet.parameters(), lr=1e-3)
    # The pipeline keeps the unwrapped UNet, which shares its weights with this one.
    unet, optimizer = accelerator.prepare(pipeline.unet.train(), optimizer)
    losses = []
    for step in range(1, step_count + 1):
        loss = compute_loss(pipeline, unet)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        validate(step)
    return losses


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("suite")
    parser.add_argument("--out", default="runs/training")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--validate-every", type=int, default=10)
    parser.add_argument("--judge", type=json.loads, default=JUDGE, help="its config, as JSON")
    options = parser.parse_args(arguments)
    pipeline = DiffusionPipeline.from_pretrained(options.model, dtype=torch.float32)

    with tiif_ray.Judge(options.judge) as judge:

        def validate(step):
            if step % options.validate_every == 0:
                results = tiif_ray.evaluate_model(  # Every rank calls it.
                    pipeline,
                    suite=options.suite,
                    judge=judge,
                    name="fine-tuned",
                    step=step,
                    out=options.out,
                    settings=SETTINGS,
                    ocr=None,
                )
                print(step, results.scores["models"][f"fine-tuned/step-{step}"]["overall"])

        torch.manual_seed(0)
        return train(pipeline, options.steps, validate)


if __name__ == "__main__":
    main()
