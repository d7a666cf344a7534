"""The model sees a picture of shapes, and names their colours from left to right. Only the picture can tell."""

import base64
import io
import random
from itertools import zip_longest
from typing import Any

import verifiers as vf
from datasets import Dataset
from PIL import Image, ImageDraw

from rl_envs._common import words_of

QUESTION = "Name the colours of the shapes from left to right, separated by commas."
COLOURS = {
    "red": (220, 30, 30),
    "green": (20, 160, 60),
    "blue": (30, 70, 220),
    "yellow": (240, 200, 20),
    "black": (0, 0, 0),
    "purple": (140, 40, 180),
}
SHAPES = 4  # each has a column of the picture to itself
COLUMN_PIXELS = 48
TRAIN_EXAMPLES = 1000
EVAL_EXAMPLES = 200


def right_places(completion: Any, answer: str, parser: Any) -> float:
    """Returns the share of the places that have the right colour. Each word too many adds a wrong place."""
    places = list(zip_longest(words_of(parser.parse_answer(completion) or ""), words_of(answer)))
    return sum(named == right for named, right in places) / len(places)


def load_environment() -> Any:
    rng = random.Random(0)
    by_picture: dict[str, Any] = {}  # no picture is drawn twice, so the eval's are unseen
    while len(by_picture) < TRAIN_EXAMPLES + EVAL_EXAMPLES:
        colours = rng.sample(list(COLOURS), SHAPES)
        url = _draw(colours, rng)
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
        by_picture[url] = {"prompt": [{"role": "user", "content": content}], "answer": ", ".join(colours)}
    examples = list(by_picture.values())
    return vf.SingleTurnEnv(
        dataset=Dataset.from_list(examples[:TRAIN_EXAMPLES]),
        eval_dataset=Dataset.from_list(examples[TRAIN_EXAMPLES:]),
        rubric=vf.Rubric(funcs=[right_places]),
    )


def _draw(colours: list[str], rng: random.Random) -> str:
    """Returns the data URL of a picture with a circle or a square of each colour, at random heights."""
    side = SHAPES * COLUMN_PIXELS
    picture = Image.new("RGB", (side, side), "white")
    pen = ImageDraw.Draw(picture)
    for column, colour in enumerate(colours):
        size = rng.randint(28, 40)
        left = column * COLUMN_PIXELS + rng.randint(2, COLUMN_PIXELS - size - 2)
        top = rng.randint(2, side - size - 2)
        draw_shape = rng.choice([pen.ellipse, pen.rectangle])
        draw_shape((left, top, left + size, top + size), fill=COLOURS[colour])
    file = io.BytesIO()
    picture.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
