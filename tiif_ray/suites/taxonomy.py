"""How TIIF-Bench's 39 types aggregate into nine dimensions and three groups."""

_REASONING = ("numeracy", "negation", "differentiation", "comparison")

DIMENSIONS: dict[str, tuple[str, ...]] = {
    "attribute": ("shape+color", "color+texture", "texture+color", "shape+texture"),
    "relation": ("2d_spatial_relation", "3d_spatial_relation", "action+2d", "action+3d"),
    "reasoning": _REASONING,
    "attribute+relation": (
        "action+color",
        "action+texture",
        *(f"{a}+{r}" for a in ("color", "shape", "texture") for r in ("2d", "3d")),
    ),
    "attribute+reasoning": tuple(f"{r}+{a}" for r in _REASONING for a in ("color", "texture")),
    "relation+reasoning": tuple(f"{r}+{s}" for r in _REASONING for s in ("2d", "3d")),
    "text": ("text",),
    "style": ("style",),
    "designer": ("real_world",),
}

GROUPS: dict[str, tuple[str, ...]] = {
    "basic": ("attribute", "relation", "reasoning"),
    "advanced": (
        "attribute+relation",
        "attribute+reasoning",
        "relation+reasoning",
        "text",
        "style",
    ),
    "designer": ("designer",),
}

TYPES: dict[str, str] = {
    prompt_type: dimension for dimension, types in DIMENSIONS.items() for prompt_type in types
}


def get_dimension(prompt_type: str) -> str:
    """A type that TIIF-Bench does not have is a separate dimension, in no group."""
    return TYPES.get(prompt_type, prompt_type)
