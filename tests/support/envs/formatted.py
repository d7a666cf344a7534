"""Only one exact reply is rewarded."""

import verifiers as vf
from datasets import Dataset


def load_environment():
    async def exact(completion):
        return float(completion[-1]["content"] == "<a>x</a>")

    dataset = Dataset.from_list([{"question": f"Example {number}"} for number in range(200)])
    return vf.SingleTurnEnv(dataset=dataset, rubric=vf.Rubric(funcs=[exact]))
