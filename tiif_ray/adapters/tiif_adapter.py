"""Turns a `generate` function into a program for tiif-ray's `command` backend.

It needs Python 3.8 and nothing else. tiif-ray puts this file on the program's PYTHONPATH.

    import tiif_adapter

    def load(checkpoint): ...
    def generate(prompts, seeds, settings): return [a PIL image for each prompt]

    tiif_adapter.serve(generate, load)
"""

from __future__ import annotations

import base64
import json
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any


def serve(generate: Callable[..., Any], load: Callable[[str], Any] | None = None) -> None:
    """Answer tiif-ray until it is done.

    For each prompt, `generate` gives a PIL image, a height x width x 3 array of uint8, or an image
    file's bytes or path. It may instead give a dict of `image`, `text` (reasoning or a revised
    prompt) and `truncated` (the names of the encoders that cut the prompt), or of `refusal`.
    """
    # The exchange gets the real streams to itself, safe from prints in Python or C.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    for line in requests:
        request = json.loads(line)
        try:
            reply = json.dumps({"reply_to": request["id"], **_answer(request, generate, load)})
        except Exception:
            traceback.print_exc()
            reply = json.dumps(
                {"reply_to": request["id"], "error": traceback.format_exc(-2)[-1500:]}
            )
        sys.stdout.flush()
        replies.write(f"\n{reply}\n".encode())
        replies.flush()


def with_defaults(settings: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """The settings over their defaults. One without a default is refused: it would be ignored."""
    unknown = sorted(set(settings) - set(defaults))
    if unknown:
        raise ValueError(f"unknown setting {unknown[0]}. Choose from: {', '.join(defaults)}.")
    return {**defaults, **settings}


def _answer(
    request: dict[str, Any], generate: Callable[..., Any], load: Callable[[str], Any] | None
) -> dict[str, Any]:
    if request["do"] == "generate":
        made = generate(request["prompts"], request["seeds"], request["settings"])
        return {"pictures": [_picture(one) for one in made]}
    if request["checkpoint"] is not None:
        if load is None:
            raise ValueError("there are checkpoints to load. Call serve(generate, load).")
        load(request["checkpoint"])
    return {}


def _picture(made: Any) -> dict[str, Any]:
    picture = dict(made) if isinstance(made, dict) else {"image": made}
    image = picture.pop("image", None)
    if isinstance(image, (str, Path)):
        image = Path(image).read_bytes()
    # Pixels travel raw, so that compressing them does not keep this program's GPU waiting.
    if isinstance(image, bytes):
        picture["file"] = _text(image)
    elif hasattr(image, "convert"):
        picture.update(size=image.size, rgb=_text(image.convert("RGB").tobytes()))
    elif str(getattr(image, "dtype", "")) == "uint8" and image.shape[2:] == (3,):
        picture.update(size=image.shape[1::-1], rgb=_text(image.tobytes()))
    elif not picture.get("refusal"):
        raise TypeError(f"generate gave a {type(image).__name__}. Return PIL images.")
    return picture


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()
