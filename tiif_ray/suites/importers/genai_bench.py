"""GenAI-Bench: one VQAScore question for each prompt."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import orjson
from pydantic import BaseModel

from tiif_ray.errors import InputError
from tiif_ray.suites.suite import Prompt, Suite
from tiif_ray.suites.vqascore import create_vqascore_question
from tiif_ray.utils.text_io import decode_text, read_bytes
from tiif_ray.utils.validation import validate_data

logger = logging.getLogger(__name__)

FILE = "genai_image.json"
NOTE = (
    "An approximation of GenAI-Bench: VQAScore from the job's judge, where the published scores "
    "use CLIP-FlanT5-XXL. Do not set it beside them."
)
_LEVELS = ("basic", "advanced")


class _Row(BaseModel):
    prompt: str


def read_suite(files: Sequence[Path]) -> Suite:
    path, skills_path = files[0], files[0].with_name("genai_skills.json")
    rows = validate_data(dict[str, _Row], _read_json(path), str(path))
    tags = defaultdict(list)
    for tag, prompt_ids in validate_data(
        dict[str, list[int]], _read_json(skills_path), str(skills_path)
    ).items():
        for prompt_id in dict.fromkeys(prompt_ids):
            tags[prompt_id].append(tag)

    prompts, counts = [], Counter[str]()
    for name, row in rows.items():
        if prompt_tags := tags.get(validate_data(int, name, f"{path}: {name}")):
            prompt_type = next((tag for tag in prompt_tags if tag in _LEVELS), "other")
            question = create_vqascore_question(row.prompt)
            meta = {"id": name, "skills": [tag for tag in prompt_tags if tag not in _LEVELS]}
            prompts.append(
                Prompt(
                    prompt_type, counts[prompt_type], {"short": row.prompt}, (question,), meta=meta
                )
            )
            counts[prompt_type] += 1
    notes = [NOTE]
    if untagged_count := len(rows) - len(prompts):
        notes.append(
            f"{untagged_count} prompts with no skill are left out, as in the official `all`."
        )
        logger.info(notes[-1])
    return Suite("GenAI-Bench", tuple(prompts), "vqascore", tuple(notes))


def _read_json(path: Path) -> Any:
    try:
        return orjson.loads(decode_text(read_bytes(path), str(path)))
    except orjson.JSONDecodeError as error:
        raise InputError(f"{path}: line {error.lineno}: not JSON ({error.msg}).") from error
