"""A table's images, in the layouts that people have them in."""

import base64
import json

import datasets
import pytest

from rl_core.images import decoding
from rl_core.images.store import image_urls, read_url
from rl_envs import _notes, dataset
from rl_envs._data import images
from support.vision import picture

FILES = [picture(seed) for seed in range(40)]


@pytest.fixture(autouse=True)
def sees_images():
    token = images.CHECK.set(decoding.check)
    yield
    images.CHECK.reset(token)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my pictures").mkdir()
    for number, file in enumerate(FILES):
        (tmp_path / f"my pictures/#{number}.png").write_bytes(file)
    return tmp_path


def load(path, rows, **args):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return dataset.load_environment(str(path), **args)


def shown(example):
    """The prompt's texts and files, in order."""
    contents = [message["content"] for message in example["prompt"]]
    parts = [part for content in contents for part in ([{"text": content}] if isinstance(content, str) else content)]
    return [part.get("text") or read_url(part["image_url"]["url"]) for part in parts]


PATH = "my pictures/#0.png"
DATA_URL = f"data:image/png;base64,{base64.b64encode(FILES[0]).decode()}"
WHAT = {"type": "text", "text": "What?"}


@pytest.mark.parametrize(
    ("row", "args"),
    [
        ({"image": PATH, "question": "What?"}, {}),
        ({"Image": PATH.replace("/", "\\"), "question": "<image>What?"}, {}),
        ({"images": [DATA_URL], "prompt": [{"role": "user", "content": [{"type": "image"}, WHAT]}]}, {}),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": PATH}}, WHAT]}]}, {}),
        ({"scan": PATH}, {"image_column": "scan", "prompt_template": "What?"}),
    ],
)
def test_the_usual_layouts_give_one_prompt(row, args, folder):
    environment = load(folder / "a.jsonl", [row | {"answer": "noise"}], **args)
    assert shown(environment.get_dataset()[0]) == [FILES[0], "What?"]


def test_parquet_holds_images_as_datasets_writes_them(folder):
    table = datasets.Dataset.from_dict({"image": [{"bytes": FILES[0]}], "question": ["What?"], "answer": ["noise"]})
    table.cast_column("image", datasets.Image()).to_parquet(folder / "a.parquet")
    assert shown(dataset.load_environment(str(folder / "a.parquet")).get_dataset()[0]) == [FILES[0], "What?"]


def test_a_picture_is_held_out_by_its_contents_and_never_shown_as_an_example(folder):
    for number, file in enumerate(FILES):
        (folder / f"copy{number}.png").write_bytes(file)
    names = [f"my pictures/#{number}.png" for number in range(40)] + [f"copy{number}.png" for number in range(40)]
    rows = [{"image": name, "question": "What?", "answer": "noise"} for name in names]
    environment = load(folder / "a.jsonl", rows, eval_fraction=0.3, few_shot=2)
    train, held_out = (
        [shown(each) for each in split] for split in (environment.get_dataset(), environment.get_eval_dataset())
    )
    asked_in_training, asked_in_eval = ({prompt[-2] for prompt in split} for split in (train, held_out))
    examples = {train[0][0], train[0][3]}
    assert len(asked_in_eval) > 4
    assert (
        len(asked_in_training) + len(asked_in_eval) + len(examples)
        == len(asked_in_training | asked_in_eval | examples)
        == 40
    )


def test_a_model_that_sees_none_leaves_the_column_out_and_says_so(folder):
    images.CHECK.set(None)
    _notes.LISTENER.set(_notes.Listener())  # a test that loads an environment as a worker does may have left its own
    with pytest.warns(UserWarning, match="Images need a vision model"):
        environment = load(folder / "a.jsonl", [{"image": "https://a.example/1.png", "question": "Q", "answer": "A"}])
    assert not image_urls(environment.get_dataset()[0]["prompt"])


@pytest.mark.parametrize(
    ("cell", "file", "error"),
    [
        ("nowhere.png", None, 'there is no image file ".*nowhere.png"'),
        ("https://a.example/1.png", None, "downloads none"),
        ("bad.png", b"<html>", "bad.png: an image is damaged, or is none of"),
        ("bad.png", picture(1, (400, 400), kind="JPEG")[:5000], "bad.png: an image is damaged"),
        ("bad.png", FILES[0] + bytes(21 * 2**20), "has 21 MiB, and the limit is 20"),
        (
            "bad.png",
            b"GIF89a" + (10_000).to_bytes(2, "little") * 2 + b"\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;",
            "50 megapixels",
        ),
        ([PATH, PATH], None, "places for 1 images, and the row has 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_its_row_before_training(cell, file, error, folder):
    if file:
        (folder / cell).write_bytes(file)
    rows = [{"image": each, "question": "<image>What?", "answer": "A"} for each in (PATH, cell)]
    with pytest.raises(ValueError, match=f"line 2: .*{error}"):
        load(folder / "a.jsonl", rows)


@pytest.mark.parametrize(
    ("file", "error"),
    [(picture(1, (900, 4)), "200 times as long"), (picture(1, exif=b"Exif\0\0not TIFF"), "EXIF")],
    ids=["thin", "EXIF"],
)
def test_an_image_that_would_end_the_run_later_is_refused_with_its_row(file, error, folder):
    (folder / "odd.png").write_bytes(file)
    with pytest.raises(ValueError, match=rf"line 1: .*odd\.png: .*{error}"):
        load(folder / "a.jsonl", [{"image": "odd.png", "question": "?", "answer": "a"}])


def test_a_column_of_file_names_holds_images_however_its_accents_are_spelt(folder):
    (folder / "e\u0301.png").write_bytes(FILES[0])
    environment = load(folder / "metadata.jsonl", [{"file_name": "\xe9.png", "question": "?", "answer": "a"}])
    assert [read_url(url) for url in image_urls(environment.get_dataset()[0]["prompt"])] == [FILES[0]]


@pytest.mark.parametrize("args", [{}, {"prompt_template": "Which digit?"}])
def test_an_empty_cell_is_refused_where_the_prompt_needs_an_image(args, folder):
    with pytest.raises(ValueError, match=r"has no"):
        load(folder / "a.jsonl", [{"image": "", "question": "<image> What?", "answer": "a"}], **args)
