from dataclasses import asdict
from typing import Annotated

import typer

from tiif_ray.cli.commands.run import Changes, Out
from tiif_ray.cli.options import AsJson, print_json
from tiif_ray.errors import InputError

app = typer.Typer()


@app.command()
def doctor(
    job: Annotated[str | None, typer.Argument(metavar="[JOB.yaml]", help="The job file.")] = None,
    out: Out = None,
    overrides: Changes = None,
    smoke: Annotated[
        bool,
        typer.Option(
            "--smoke", help="Also run each model entry and evaluator once, and estimate the job."
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Check whether this machine or cluster can run a job."""
    from tiif_ray.config.loader import load_job
    from tiif_ray.diagnostics.doctor import Doctor
    from tiif_ray.engine.engine import EvalEngine
    from tiif_ray.report.terminal.formatting import wrap_paragraph

    if smoke and not job:
        raise InputError("--smoke needs a job file: tiif-ray doctor --smoke JOB.yaml")
    plan = None
    if job:
        plan = EvalEngine(*load_job(job, out=out, overrides=overrides or ()), dry=True).get_plan()
    checks = []
    with Doctor(plan) as checker:
        for check in checker.run_checks(smoke=smoke):
            checks.append(check)
            if not as_json:
                label = f"{'ok' if check.passed else 'FAIL':5}{check.name:10} "
                print(wrap_paragraph(check.detail, label), flush=True)
    if as_json:
        estimate = {"estimate": checker.estimate and asdict(checker.estimate)} if smoke else {}
        print_json({"checks": list(map(asdict, checks)), **estimate})
    raise typer.Exit(not all(check.passed for check in checks))
