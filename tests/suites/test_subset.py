from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiif_ray.errors import InputError
from tiif_ray.suites.loader import load_suite
from tiif_ray.suites.subset import select_subset
from tiif_ray.suites.suite import Prompt, Question, Suite
from tiif_ray.suites.taxonomy import get_dimension

STARTER = load_suite("starter")


@given(st.integers(1, 80), st.integers(0, 5))
def test_select_subset_is_stratified_and_nested(count, seed):
    prompts = select_subset(STARTER, count=count, seed=seed).prompts
    assert len(prompts) == count
    assert len({get_dimension(prompt.type) for prompt in prompts}) == min(count, 9)
    assert len({prompt.type for prompt in prompts}) == min(count, 39)
    larger = select_subset(STARTER, count=count + 1, seed=seed).prompts
    assert [prompt for prompt in larger if prompt in prompts] == list(prompts)


def test_select_subset_keeps_type_proportions():
    sizes = {"big": 90, "small": 10}
    prompts = [
        Prompt(t, n, {"short": "x"}, (Question("?"),)) for t in sizes for n in range(sizes[t])
    ]
    selected = select_subset(Suite("own", tuple(prompts)), count=20).prompts
    assert Counter(prompt.type for prompt in selected) == {"big": 18, "small": 2}


def test_select_subset_labels_its_name():
    subset = select_subset(STARTER, types=["text", "reasoning"], lengths=["long"])
    assert subset.name == "starter (subset: reasoning, text, long)"
    assert (len(subset.prompts), subset.lengths) == (11, ("long",))
    assert select_subset(STARTER, count=500, lengths=["long", "short"]) is STARTER


def test_select_subset_rejects_unknown_type_or_length():
    with pytest.raises(InputError, match="Did you mean 'numeracy'"):
        select_subset(STARTER, types=["numercy"])
    with pytest.raises(InputError, match="no length 'medium'"):
        select_subset(STARTER, lengths=["medium"])
