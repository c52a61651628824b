from typing import Annotated

import typer

from tiif_ray.cli.options import AsJson, print_json

app = typer.Typer()


@app.command()
def check(
    reference: Annotated[
        str, typer.Argument(metavar="SUITE", help="A built-in suite, a file or a directory.")
    ],
    as_json: AsJson = False,
) -> None:
    """List a suite's faults, and exit 1 if it has any."""
    from tiif_ray.suites.validation import check_suite, format_issue_summary

    suite, issues = check_suite(reference)
    answers = [question.expected for prompt in suite.prompts for question in prompt.questions]
    if as_json:
        print_json(
            {
                "suite": suite.name,
                "prompts": len(suite.prompts),
                "questions": len(answers),
                "expecting_no": answers.count(False),
                "notes": suite.notes,
                "faults": [{"kind": issue.kind, "message": issue.message} for issue in issues],
            }
        )
    else:
        for issue in issues:
            print(f"{issue.kind}: {issue.message}")
        for note in suite.notes:
            print(f"note: {note}")
        print(
            f"{suite.name}: {len(suite.prompts):,} prompts, {len(answers):,} questions "
            f"({answers.count(False):,} expect no); {format_issue_summary(issues)}."
        )
    raise typer.Exit(1 if issues else 0)
