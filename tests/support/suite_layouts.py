"""Write small suites and image directories."""

import json

from PIL import Image


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def write_images(directory, *names, color="blue"):
    """Write 8 by 8 PNG data under each name. The images differ from each other in one pixel."""
    for index, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        image = Image.new("RGB", (8, 8), color)
        image.putpixel((1, 1), (index % 256, 1, 1))
        image.save(directory / name, "PNG")
    return directory


def write_official_files(directory, prompt_type="numeracy", nouns=("frogs", "kites", "lamps")):
    """Return the paths of the type's prompt file and question file."""
    prompt_rows = [
        {
            "type": prompt_type,
            "short_description": f"two {noun}",
            "long_description": f"a pair of {noun}",
        }
        for noun in nouns
    ]
    question_rows = [
        {
            "type": prompt_type,
            "yn_question_list": [f"Are there {noun}? "],
            "yn_answer_list": ["YES "],
        }
        for noun in nouns
    ]
    return (
        write_lines(directory / f"own_prompts/{prompt_type}_prompts.jsonl", prompt_rows),
        write_lines(
            directory / f"own_eval_prompts/{prompt_type}_eval_prompts.jsonl", question_rows
        ),
    )
