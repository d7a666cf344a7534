import json
import shutil

from support.runs import rl, rows, write_config

CODE = """import os
from transformers import LlamaConfig, LlamaForCausalLM

open(os.environ["RAN"], "w").close()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_on_request(tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    (model / "own.py").write_text(CODE)
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | own))
    variables = {
        "RAN": str(tmp_path / "ran"),
        "HF_MODULES_CACHE": str(tmp_path / "modules"),
        "CUDA_VISIBLE_DEVICES": "",
    }
    config = write_config(tmp_path, model, max_steps=1)

    assert "trust_remote_code = true" in rl(*config, variables=variables, status=2).stderr
    assert not (tmp_path / "ran").exists()
    rl(*config, "--trust-remote-code", variables=variables)
    assert (tmp_path / "ran").exists()
    assert rows(tmp_path / "run/metrics.jsonl")[0]["mismatch_kl"] < 1e-4
