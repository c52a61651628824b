"""The command-line options that the benchmarks and the GPU check share."""

import argparse
import os
from pathlib import Path


def create_parser(program: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=program, description=description)
    add = parser.add_argument
    add("--toy", action="store_true", help="run on a CPU, at a size that measures nothing")
    add(
        "--suite",
        default=os.environ.get("TESTMINI"),
        help="default: $TESTMINI or tiif:testmini; with --toy, starter; for cpu-sweep, the demo's",
    )
    add(
        "--judge-model",
        default=os.environ.get("QWEN_SHELL"),
        help="a directory or hub id; no weights are read (default: $QWEN_SHELL or Qwen2.5-VL-7B)",
    )
    add(
        "--output-directory",
        type=Path,
        default=Path("runs/benchmarks"),
        help="for logs and kernel profiles (default: %(default)s)",
    )
    return parser
