"""`python -m benchmarks NAME`: a module whose `run(options)` gives ours, baseline, ratio, unit."""

import argparse
import contextlib
import copy
import json
import signal
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from benchmarks.options import create_parser
from tiif_ray.errors import InputError
from tiif_ray.executor.hardware import has_gpu

# The requirements of each benchmark. At toy size, none requires a GPU.
BENCHMARKS = {
    "overhead": (),
    "cpu-sweep": (),
    "in-process": (),
    "verdict-flips": (),
    "judge-flips": ("vLLM",),
    "watch": (),
    "denoiser": ("a GPU",),
    "sweep": ("a GPU", "vLLM"),
    "judge": ("a GPU", "vLLM"),
    "startup": ("a GPU", "vLLM"),
    "autoregressive": ("a GPU",),
    "swap": ("a GPU",),
}
_HEADLINE_KEYS = ("ours", "baseline", "ratio", "unit", "toy")


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = create_parser("python -m benchmarks", "Speed, against a baseline in the same run.")
    add = parser.add_argument
    add("name", choices=[*BENCHMARKS, "all"])
    add("--json", action="store_true", help="print one JSON document")
    add("--models", nargs="+", choices=["sana", "sdxl", "flux"], help="the diffusion models to run")
    add("--variants", nargs="+", help="the candidate optimisations of denoiser or judge to time")
    return parser.parse_args(arguments)


def run_benchmark(name: str, options: argparse.Namespace) -> dict[str, Any]:
    is_available = {"a GPU": options.toy or has_gpu(), "vLLM": find_spec("vllm")}
    if missing := [need for need in BENCHMARKS[name] if not is_available[need]]:
        return _create_unmeasured_result(f"it needs {' and '.join(missing)}")
    options = copy.copy(options)
    options.output_directory = options.output_directory.absolute() / name
    options.output_directory.mkdir(parents=True, exist_ok=True)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            result = import_module(f"benchmarks.{name.replace('-', '_')}").run(options)
    except Exception as error:  # The remaining benchmarks still run.
        if not isinstance(error, InputError):
            traceback.print_exc()
        return _create_unmeasured_result(str(error).partition("\n")[0]) | {"failed": True}
    result |= {"toy": options.toy}
    (options.output_directory / "result.json").write_text(json.dumps(result, indent=1))
    return result


def _create_unmeasured_result(reason: str) -> dict[str, Any]:
    return {"ours": None, "baseline": None, "ratio": None, "not_measured": reason}


def format_result(name: str, result: Mapping[str, Any]) -> Iterator[str]:
    if "not_measured" in result:
        yield f"{name}: not measured: {result['not_measured']}"
        return
    yield (
        f"{name}{' (toy size: no measure of speed)' * result['toy']}: ours {result['ours']:.4g}, "
        f"baseline {result['baseline']:.4g} {result['unit']}, ratio {result['ratio']:.2f}"
    )
    yield from _format_details({k: v for k, v in result.items() if k not in _HEADLINE_KEYS}, "  ")


def _format_details(details: Mapping[str, Any], indent: str) -> Iterator[str]:
    for key, value in details.items():
        if isinstance(value, Mapping):
            yield f"{indent}{key}:"
            yield from _format_details(value, f"{indent}  ")
        else:
            text = f"{value:.4g}" if isinstance(value, float) else value
            yield f"{indent}{key}: {'not measured' if value is None else text}"


def main(arguments: Sequence[str] | None = None) -> int:
    options, results = parse_arguments(arguments), {}
    for name in BENCHMARKS if options.name == "all" else [options.name]:
        results[name] = run_benchmark(name, options)
        if not options.json:
            print(*format_result(name, results[name]), sep="\n", flush=True)
    if options.json:
        print(json.dumps(results.get(options.name, results), indent=1))
    return int(any("failed" in result for result in results.values()))


if __name__ == "__main__":
    # At a time limit, too, stop the server and delete the weights.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
