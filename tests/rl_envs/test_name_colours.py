import io

import pytest
from PIL import Image

from rl_core.images.store import image_urls, read_url
from rl_envs import name_colours
from support.scripted import rewards


async def test_the_answer_is_what_the_picture_shows_and_each_right_place_earns_its_share():
    environment = name_colours.load_environment()
    example = environment.get_dataset()[0]
    picture = Image.open(io.BytesIO(read_url(*image_urls(example["prompt"]))))
    names = {rgb: name for name, rgb in name_colours.COLOURS.items()}
    by_column = [names.get(picture.getpixel((x, y))) for x in range(192) for y in range(192)]
    a, b, c, d = filter(None, dict.fromkeys(by_column))
    replies = [f" {a.title()}, {b}, {c}, {d}.", f"{a}, {c}, {b}, {d}", f"{a}", f"{a} {b} {c} {d} {a}", ""]
    assert await rewards(environment, *([reply] for reply in replies)) == pytest.approx([1, 0.5, 0.25, 0.8, 0])
