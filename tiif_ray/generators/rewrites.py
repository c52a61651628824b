"""Read the `rewrites` file: texts that a generator receives instead of the suite's prompts."""

import unicodedata
from collections.abc import Sequence

from tiif_ray.config.models import ModelEntry
from tiif_ray.errors import InputError
from tiif_ray.suites.items import Items
from tiif_ray.utils.filesystem import list_files, read_file
from tiif_ray.utils.text_io import MAX_BYTES, iterate_json_lines

_ROW_FORMAT = '{"prompt": "the suite\'s text", "rewrite": "the new text"}'


def get_rewritten_prompts(entry: ModelEntry, items: Items) -> Sequence[str] | None:
    """Return each item's rewritten text, or None if the entry has no `rewrites`."""
    if entry.rewrites is None:
        return None
    rewrites = _read_rewrites(entry.rewrites)
    # A pasted prompt can differ from the suite's in Unicode form or in its spaces.
    by_normalized_text = {_normalize_prompt(prompt): text for prompt, text in rewrites.items()}
    texts = [
        rewrites.get(item.text.strip()) or by_normalized_text.get(_normalize_prompt(item.text), "")
        for item in items.rows
    ]
    # A score over a mix of rewritten and original prompts would describe neither.
    if missing := [item for item, text in zip(items.rows, texts, strict=True) if not text]:
        raise InputError(
            f"{entry.rewrites}: {len(missing)} of {len(items)} items have no rewrite, such as "
            f"{missing[0]}: {missing[0].text!r:.80}. Add a line for each; it may repeat the text."
        )
    return texts


def _normalize_prompt(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def _read_rewrites(location: str) -> dict[str, str]:
    try:
        if sum(file.size for file in list_files(location)) > MAX_BYTES:
            raise InputError(f"{location}: larger than the limit of {MAX_BYTES >> 20} MiB.")
        data = read_file(location)
    except OSError as error:
        raise InputError(f"rewrites: cannot read {location}: {error}") from error
    rewrites: dict[str, str] = {}
    for line_location, row in iterate_json_lines(data, location):
        prompt, rewrite = map((row or {}).get, ("prompt", "rewrite"))
        if not (isinstance(prompt, str) and isinstance(rewrite, str) and rewrite.strip()):
            raise InputError(f"{line_location}: expected {_ROW_FORMAT}.")
        if rewrites.setdefault(prompt.strip(), rewrite) != rewrite:
            raise InputError(f"{line_location}: a second rewrite of {prompt!r:.80}. Keep one.")
    return rewrites
