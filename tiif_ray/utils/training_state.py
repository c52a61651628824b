"""Identify the files that trainers save to resume training, which no model reads."""

import re

_FILE_PATTERN = re.compile(
    r"""
    .*_optim_states\.pt | zero_to_fp32\.py | latest(_universal)?          # DeepSpeed
    | (dl_state_dict|sampler|scheduler|lr_scheduler|scaler).*\.(bin|pt)  # accelerate
    | random_states_.* | rng_state.* | custom_checkpoint_\d+\.pkl
    | trainer_state\.json | training_args\.bin                            # transformers
    | optimizer(?!.*\.(py|ya?ml|sh)$).*
    | latest_checkpointed_iteration\.txt | events\.out\.tfevents\..*      # Megatron, TensorBoard
    """,
    re.VERBOSE,
)
# `scheduler/` is a pipeline component, and `latest/` can be a checkpoint.
_DIRECTORY_PATTERN = re.compile(r"optimizer(_\d+)?")


def is_training_state(name: str, *, is_directory: bool = False) -> bool:
    """Return whether `name`, a file name or a relative path, is or is inside training state."""
    *parents, base_name = name.split("/")
    pattern = _DIRECTORY_PATTERN if is_directory else _FILE_PATTERN
    return bool(pattern.fullmatch(base_name)) or any(map(_DIRECTORY_PATTERN.fullmatch, parents))
