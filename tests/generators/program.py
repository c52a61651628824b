"""An adapter for the `command` backend that prints a lot. It needs only the standard library."""

import os
import subprocess
import sys
import time

import tiif_adapter

sys.stdout.write('{"starting": "with no newline')
sys.stdout.flush()
level = 255


class SolidImage:
    def __init__(self, *color):
        self.size, self.color = (3, 2), color

    def convert(self, mode):
        return self

    def tobytes(self):
        return bytes(self.color) * 6


def load(checkpoint):
    global level
    with open(checkpoint) as file:  # noqa: PTH123
        level = int(file.read())


def generate_image(prompt, seed, settings):
    if prompt == "crash":
        print("segmentation fault in kernel 7", file=sys.stderr, flush=True)
        os._exit(3)
    if prompt == "hang":
        time.sleep(600)
    if prompt == "raise":
        raise KeyError("no such token")
    if prompt == "forbidden":
        return {"refusal": "policy"}
    pids = [os.getpid()]
    if prompt == "helper":
        pids.append(subprocess.Popen(["sleep", "600"]).pid)
    return {
        "image": SolidImage(level, seed % 256, settings.get("blue", 0)),
        "text": " ".join(map(str, pids)),
    }


def generate(prompts, seeds, settings):
    print('{"reply_to": 1, "pictures": []}')
    os.write(1, b"\xff from C " * 20_000)
    if len(prompts) > settings.get("max_batch_size", 100):
        raise RuntimeError("CUDA out of memory")
    return [generate_image(prompt, seeds[row], settings) for row, prompt in enumerate(prompts)]


tiif_adapter.serve(generate, load)
