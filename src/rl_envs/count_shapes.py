"""The model sees a picture of coloured shapes, and says how many have one colour. Only the picture can tell."""

import base64
import io
import random
from typing import Annotated, Any

import verifiers as vf
from datasets import Dataset
from PIL import Image, ImageDraw
from pydantic import Field

from rl_envs._common import validate_arguments
from rl_envs._grading.texts import is_same

COLOURS = {"red": (220, 30, 30), "green": (20, 160, 60), "blue": (30, 70, 220)}
CELLS = 3  # in each row and each column. A cell holds at most one shape
CELL_PIXELS = 64
MOST_OF_A_COLOUR = 4
TRAIN_EXAMPLES = 1000
EVAL_EXAMPLES = 200


def right_count(completion: Any, answer: str, parser: Any) -> float:
    return float(is_same(parser.parse_answer(completion) or "", answer))


@validate_arguments
def load_environment(most_others: Annotated[int, Field(ge=0, le=5)] = 3) -> Any:
    """`most_others` is how many shapes of other colours a picture may have."""
    rng = random.Random(0)
    by_picture: dict[str, Any] = {}  # no picture is drawn twice, so the eval's are unseen
    while len(by_picture) < TRAIN_EXAMPLES + EVAL_EXAMPLES:
        colour, *other_colours = rng.sample(list(COLOURS), len(COLOURS))
        count = rng.randint(1, MOST_OF_A_COLOUR)
        url = _draw([colour] * count + rng.choices(other_colours, k=rng.randint(0, most_others)), rng)
        question = f"How many {colour} shapes are there? Answer with a digit."
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
        by_picture[url] = {"prompt": [{"role": "user", "content": content}], "answer": str(count)}
    examples = list(by_picture.values())
    return vf.SingleTurnEnv(
        dataset=Dataset.from_list(examples[:TRAIN_EXAMPLES]),
        eval_dataset=Dataset.from_list(examples[TRAIN_EXAMPLES:]),
        rubric=vf.Rubric(funcs=[right_count]),
    )


def _draw(colours: list[str], rng: random.Random) -> str:
    """Returns the data URL of a picture with one shape for each of the colours."""
    picture = Image.new("RGB", (CELLS * CELL_PIXELS,) * 2, "white")
    pen = ImageDraw.Draw(picture)
    for colour, cell in zip(colours, rng.sample(range(CELLS**2), len(colours)), strict=True):
        size = rng.randint(28, 44)
        left, top = (place * CELL_PIXELS + rng.randint(4, CELL_PIXELS - size - 4) for place in divmod(cell, CELLS))
        draw_shape = rng.choice([pen.ellipse, pen.rectangle])
        draw_shape((left, top, left + size, top + size), fill=COLOURS[colour])
    file = io.BytesIO()
    picture.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
