import tomllib

from rl_core.config import Config
from rl_core.config.foreign.verifiers_gepa import translate

CLASSIC = """
model = "small"
reflection_model = "large"
endpoints_path = "endpoints.toml"
tui = true
env = [{ env_id = "riddles", env_args = { level = 2 } }]
sampling = { max_tokens = 9, temperature = 0 }
gepa = { max_calls = 70, num_val = 5, seed = 3, max_concurrent = 2 }
"""
FOR_TASKSETS = """
model = "small"
max_total_rollouts = 70
num_val = 5
initial_prompt = "Begin."
client = { base_url = "http://localhost:1/v1" }
env.taskset = { id = "riddles", level = 2 }
"""


def test_a_classic_file_with_its_registry_of_endpoints(tmp_path):
    registry = '[[endpoint]]\nendpoint_id = "large"\nmodel = "l-1"\nurl = "http://localhost:1/v1"\nkey = "MY_KEY"'
    (tmp_path / "endpoints.toml").write_text(registry)
    table, ignored = translate(tomllib.loads(CLASSIC), tmp_path)
    config = Config(**table)
    assert (config.model, config.seed, config.env[0].id, config.env[0].args) == ("small", 3, "riddles", {"level": 2})
    assert (config.gepa.max_calls, config.gepa.client, config.gepa.reflection_model) == (70, None, "l-1")
    assert (config.gepa.reflection_client.api_key_var, ignored) == ("MY_KEY", ["gepa.max_concurrent", "tui"])


def test_a_file_for_tasksets(tmp_path):
    config = Config(**translate(tomllib.loads(FOR_TASKSETS), tmp_path)[0])
    assert (config.env[0].id, config.env[0].args, config.env[0].system_prompt) == ("riddles", {"level": 2}, "Begin.")
    assert (config.gepa.max_calls, config.gepa.num_val, config.gepa.client.base_url) == (70, 5, "http://localhost:1/v1")
