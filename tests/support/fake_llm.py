"""A scripted language model that returns valid responses for each stage of a build."""

import json
import re

from tests.support.mock_openai_server import create_completion
from tiif_ray.synthesis.config import read_meta_prompts, read_pools
from tiif_ray.synthesis.stemming import contains_concept

STAGES = {text: stage for stage, text in read_meta_prompts(None).stages.items()}
PADDING = " Soft light falls across the quiet place." * 4


def get_stage(request):
    return STAGES[request.body["messages"][0]["content"]]


def get_prompt(request):
    return request.text.splitlines()[0].removeprefix("Prompt: ")


def extract_pools(request):
    pools = read_pools()
    names = request.body["response_format"]["json_schema"]["schema"]["required"]
    return {
        name: [c for c in pools[name] if contains_concept(request.text, c)][:15] for name in names
    }


def list_theme_concepts(request):
    return {"object": ["whisk", "ladle", "wok", "grater", "sieve"], "creature": ["cook"]}


def compose_prompt(request):
    if match := re.match(r"Describe .* shows a ([\w ]+),.*\"(\w+)\"", request.text):
        return {"scene": f"A poster of a {match[1]}", "words": [match[2].title(), "Today"]}
    requirements = re.split(r"(?<=\.) (?!The first is)", request.text.splitlines()[0])[0]
    return {"prompt": requirements.replace("Show", "Here is")}


def write_questions(request):
    """One question on the whole prompt, and one on each of its longer words."""
    prompt = get_prompt(request).removeprefix("Here is ").rstrip(".")
    concepts = [prompt, *re.findall(r"\w{6,}", prompt)[:3]]
    return {
        "concepts": [
            {"concept": c, "question": f"Is there {c}?", "contrast": f"Is there a ghost, not {c}?"}
            for c in concepts
        ]
    }


def verify_questions(request):
    return {
        "answers": ["no" if "ghost" in line else "yes" for line in request.text.splitlines()[1:]]
    }


def expand_prompt(request):
    return {"long": get_prompt(request) + PADDING}


STAGE_HANDLERS = {
    "extract": extract_pools,
    "theme": list_theme_concepts,
    "compose": compose_prompt,
    "question": write_questions,
    "verify": verify_questions,
    "lengthen": expand_prompt,
}


def create_handler(**overrides):
    """Return a server handler. An override returns a stage's JSON, or a whole HTTP response."""

    def handler(request):
        response = (STAGE_HANDLERS | overrides)[get_stage(request)](request)
        return create_completion(json.dumps(response)) if isinstance(response, dict) else response

    return handler
