"""The judge whose scores are comparable with the published TIIF-Bench leaderboard."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

LEADERBOARD_PRESET = "tiif-leaderboard"
LEADERBOARD_MODEL = "Qwen/Qwen2.5-VL-72B-Instruct"


def get_leaderboard_mismatches(judge: Mapping[str, Any]) -> list[str]:
    """Return each way in which a stored judge differs from the leaderboard's; empty if none.

    `judge` is a job record's description of it: its identity and its `weights`.
    A local copy or a served model is recognised by its name, since its weights cannot be compared
    with the hub's offline.
    """
    weights = judge.get("weights", {}).get("model", {})
    model = weights.get("location") or judge.get("model") or judge.get("backend") or "unknown"
    organization, name = LEADERBOARD_MODEL.lower().split("/")
    parts = PurePosixPath(model.lower()).parts
    mismatches = []
    if parts[-1:] != (name,) and f"models--{organization}--{name}" not in parts:
        mismatches.append(f"model is {model}, not {LEADERBOARD_MODEL}")
    if (protocol := judge.get("protocol", "per-question")) != "official":
        mismatches.append(f"protocol is {protocol}, not official")
    elif judge["temperature"] != 1:
        mismatches.append(f"temperature is {judge['temperature']}, not 1")
    mismatches += [
        f"{key} is set" for key in ("quantization", "processor", "options") if judge.get(key)
    ]
    return mismatches
