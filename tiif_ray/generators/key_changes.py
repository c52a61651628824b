"""Explain why a model's cache key differs from the one that a run directory stores for it."""

from collections.abc import Iterator, Mapping
from typing import Any

from tiif_ray.utils.redaction import redact_secrets
from tiif_ray.utils.user_code import UserCode

_MAX_NAMED_FILES = 3


def describe_key_changes(
    stored_details: Mapping[str, Any], details: Mapping[str, Any], user_code: UserCode | None
) -> list[str]:
    """Return one phrase for each difference between two values of `ModelInfo.details`.

    It also compares evaluators, whose details are their identity and `weights`.
    """
    stored, current = (dict(redact_secrets(dict(d))) for d in (stored_details, details))
    reasons = list(_compare_weights(stored.pop("weights", {}), current.pop("weights", {})))
    is_code_changed = stored.pop("code", None) != current.pop("code", None)
    setting_changes = list(_compare_values("", stored, current))
    if is_code_changed and user_code and user_code.changed_files:
        paths = user_code.changed_files
        remainder = len(paths) - _MAX_NAMED_FILES
        suffix = f" and {remainder} more files" if remainder > 0 else ""
        reasons.append(f"{', '.join(paths[:_MAX_NAMED_FILES])}{suffix} changed")
    elif is_code_changed and not setting_changes:
        reasons.append("its code differs from the stored version")
    return reasons + setting_changes


def _compare_weights(stored: Mapping[str, Any], current: Mapping[str, Any]) -> Iterator[str]:
    for role, source in current.items():
        previous = stored.get(role)
        if previous is None:
            yield f"{role} {source['location']} was added"
        elif previous.get("commit") != source.get("commit"):
            commits = (str(weights.get("commit"))[:8] for weights in (previous, source))
            yield "{} moved from commit {} to {}".format(source["location"], *commits)
        elif source.get("digest") is None and "digest" in source:
            yield f"{source['location']} was modified or moved, and will be hashed again"
        elif previous.get("digest") != source.get("digest"):
            yield f"the content of {source['location']} changed"
    yield from (f"{role} was removed" for role in stored if role not in current)


def _compare_values(name: str, stored: Any, current: Any) -> Iterator[str]:
    if (
        isinstance(stored or {}, Mapping)
        and isinstance(current or {}, Mapping)
        and (stored or current)
    ):
        for key in dict.fromkeys([*(stored or {}), *(current or {})]):
            values = ((mapping or {}).get(key) for mapping in (stored, current))
            yield from _compare_values(f"{name}.{key}".lstrip("."), *values)
    elif stored != current:
        yield f"{name} changed from {stored!r:.80} to {current!r:.80}"
