"""The model is shown a picture, and after its reply another. The reward varies with any text."""

import base64
import io
import random
import zlib

import verifiers as vf
from datasets import Dataset
from PIL import Image


def message(seed):
    Image.frombytes("RGB", (40, 24), random.Random(seed).randbytes(40 * 24 * 3)).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "?"}],
    }


class Pictures(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **_):
        return [vf.UserMessage(**message(100))]


def load_environment():
    def arbitrary(completion):
        return zlib.crc32(str(completion).encode()) / 2**32

    dataset = Dataset.from_list([{"prompt": [message(seed)]} for seed in range(4)])
    return Pictures(dataset=dataset, rubric=vf.Rubric(funcs=[arbitrary]), max_turns=2)
