from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rapidfuzz.distance import Levenshtein

from tiif_ray import gned, ocr_recall

words = st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=4)


@given(words, words)
def test_gned_is_minimum_over_all_matchings(targets, recognized):
    shorter, longer = sorted((targets, recognized), key=len)
    cheapest = min(
        sum(map(Levenshtein.normalized_distance, shorter, selected))
        for selected in permutations(longer, len(shorter))
    )
    assert gned(targets, recognized) == pytest.approx(
        (cheapest + len(longer) - len(shorter)) / len(longer)
    )


@given(words, words)
def test_ocr_recall_takes_first_unused_close_word(targets, recognized):
    unused = list(recognized)
    for target in targets:
        close = [word for word in unused if Levenshtein.normalized_distance(target, word) <= 0.3]
        if close:
            unused.remove(close[0])
    assert ocr_recall(targets, recognized) == (len(recognized) - len(unused)) / len(targets)


@pytest.mark.parametrize(
    "recognized", [["Big  sale "], ["BIG\tsale"], ["", "big", " sale"], "big sale"]
)
def test_text_scores_ignore_extra_whitespace(recognized):
    assert (gned(["big sale"], recognized), ocr_recall(["big sale"], recognized)) == (0, 1)


def test_text_scores_are_worst_without_recognized_words():
    assert (gned(["sale"], []), ocr_recall(["sale"], [""])) == (1, 0)
