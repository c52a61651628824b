"""The default question for a prompt that has no questions of its own."""

from tiif_ray.suites.suite import Question

VQASCORE_NOTE = (
    'These prompts have no questions, so each gets the single question `Does this figure show "'
    "{prompt}\"?`. The score is VQAScore, the judge's probability of yes: an approximation of "
    "prompt following that is not comparable with TIIF-Bench scores."
)


def create_vqascore_question(prompt_text: str) -> Question:
    """Return GenAI-Bench's question, whose probability of yes is the VQAScore."""
    return Question(f'Does this figure show "{prompt_text}"?')
