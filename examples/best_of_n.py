"""Generate several images of a prompt, and keep the one that follows it best.

python examples/best_of_n.py MODEL "a red circle" --judge '{"model": "Qwen/Qwen2.5-VL-7B-Instruct"}'
"""

import argparse
import json

import torch
from diffusers import DiffusionPipeline

import tiif_ray


def select_best(judge, images, prompt, questions=None):
    """Return the best image and its result. An image that could not be judged is never chosen."""
    results = judge.score(images, prompt, questions)
    judged = [pair for pair in zip(images, results, strict=True) if pair[1].failure is None]
    if not judged:
        raise RuntimeError(f"no image could be judged: {results[0].failure}")
    return max(judged, key=lambda pair: (pair[1].score, pair[1].soft_score or 0))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("prompt")
    parser.add_argument("--question", action="append", help="by default, the VQAScore question")
    parser.add_argument("--count", type=int, default=8)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--judge", type=json.loads, help="its config, as JSON")
    parser.add_argument("--out", default="best.png")
    options = parser.parse_args(arguments)

    device, dtype = (
        ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    )
    pipeline = DiffusionPipeline.from_pretrained(options.model, dtype=dtype).to(device)
    images = pipeline(
        [options.prompt] * options.count,
        generator=[torch.Generator().manual_seed(seed) for seed in range(options.count)],
        num_inference_steps=options.steps,
    ).images
    with tiif_ray.Judge(options.judge) as judge:
        image, result = select_best(judge, images, options.prompt, options.question)
    image.save(options.out)
    print(f"{options.out}: score {result.score:.3f}")


if __name__ == "__main__":
    main()
