from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()


class Benchmark(StrEnum):
    GENEVAL = "geneval"
    COMPBENCH = "compbench"
    GENAI_BENCH = "genai-bench"
    DPG = "dpg"


@app.command("import")
def import_benchmark(
    benchmark: Annotated[Benchmark, typer.Argument(metavar="FORMAT", help=", ".join(Benchmark))],
    path: Annotated[Path, typer.Argument(help="The benchmark's data file, or its directory.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The suite file to write.")],
) -> None:
    """Convert another benchmark into a suite file."""
    from tiif_ray.suites.importers import import_suite

    suite = import_suite(benchmark.value, path, out)
    question_count = sum(len(prompt.questions) for prompt in suite.prompts)
    print(f"{out}: {len(suite.prompts):,} prompts, {question_count:,} questions, rule {suite.rule}")


@app.command()
def export(
    reference: Annotated[str, typer.Argument(metavar="SUITE", help="A built-in suite or a file.")],
    directory: Annotated[Path, typer.Argument(help="The output directory.")],
    split: Annotated[str, typer.Option(help="The prefix of the two directory names.")] = "custom",
) -> None:
    """Write a suite in TIIF-Bench's layout, for the official scripts."""
    from tiif_ray.suites.loader import load_suite
    from tiif_ray.suites.official import write_official_suite

    write_official_suite(load_suite(reference), directory, split)
    print(directory / f"{split}_prompts")
