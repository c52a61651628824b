import pytest

from tiif_ray.synthesis.stemming import contains_concept, extract_quoted_text


@pytest.mark.parametrize(
    ("text", "concept"),
    [
        ("Two foxes carry vases.", "fox carrying vase"),
        ("It hugged 3 ponies.", "hugging three pony"),
        ("Shelves of glasses, made of wood.", "wooden glass shelf"),
        ("The cup is on its left.", "to the left of"),
        ("There isn't a hat.", "without hat"),
    ],
)
def test_contains_concept_ignores_inflection(text, concept):
    assert contains_concept(text, concept)


@pytest.mark.parametrize(
    ("text", "concept"),
    [("A bored cat.", "red"), ("To the right of it.", "to the left of"), ("A hat.", "with no hat")],
)
def test_contains_concept_rejects_other_concepts(text, concept):
    assert not contains_concept(text, concept)


def test_extract_quoted_text_ignores_apostrophes():
    text = "The baker's sign says “Open,” the dogs' bowl 'Rex' and the door \"Don't knock\"."
    assert extract_quoted_text(text) == ["Open", "Rex", "Don't knock"]
