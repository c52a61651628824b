"""Arguments and options that several commands share."""

from typing import Annotated

import typer

RunDirectoryPath = Annotated[str, typer.Argument(metavar="RUN", help="A run directory.")]
ResultsPath = Annotated[
    str, typer.Argument(metavar="PATH", help="A run directory or a directory of official verdicts.")
]
ResultsPaths = Annotated[
    list[str],
    typer.Argument(metavar="PATH...", help="Run directories or directories of official verdicts."),
]
SuiteOption = Annotated[
    str | None,
    typer.Option(help="Select a suite of a run directory, or name the suite of official files."),
]
JudgeOption = Annotated[
    str | None,
    typer.Option(help="Select a judge of a run directory, or name the judge of official files."),
]
JobOption = Annotated[
    str | None,
    typer.Option(metavar="ID", help="Read the results as this job defined them. See `status`."),
]
ModelsOption = Annotated[
    list[str] | None,
    typer.Option("--models", metavar="GLOB", help="Only the models that match. Repeatable."),
]
IncludeUnranked = Annotated[
    bool, typer.Option("--all", help="Also list superseded and unfinished models, unranked.")
]
BaselineOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Compare every model with this model or entry.")
]
LeaderboardOption = Annotated[
    bool, typer.Option("--leaderboard", help="Rank among the published TIIF-Bench models.")
]
LabelsOption = Annotated[
    str | None, typer.Option(metavar="FILE", help="Apply the corrected answers of this CSV.")
]
OcrOption = Annotated[
    str | None, typer.Option(metavar="PATH", help="A file or directory of official OCR results.")
]
AllowPartial = Annotated[
    bool, typer.Option("--allow-partial", help="Average the available results, marked as partial.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
AssumeYes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]


def print_json(document: object) -> None:
    import orjson

    print(orjson.dumps(document, default=dict, option=orjson.OPT_INDENT_2).decode())
