import subprocess

import pytest

from rl_core import interpreters
from rl_core.config import Env
from rl_core.config.hardware import Inference
from rl_core.errors import InputError


def test_each_set_of_packages_has_an_interpreter_of_its_own():
    def python(version, nf4=False):
        return interpreters.vllm_python(Inference(version=version), nf4)

    assert len({python("0.36.0"), python("0.36.0"), python("0.36.0", True), python("0.32.0"), python(None)}) == 4
    plugins = [interpreters.for_vllm(Inference(version=each), True).requirements[1] for each in ("0.19.1", "0.36.0")]
    assert plugins == ["bitsandbytes", "vllm-bnb-plugin"]


@pytest.mark.tier(2)
def test_another_verifiers_is_installed_once(verifiers_04):
    interpreters.for_env(Env(id="e", verifiers="0.4.0")).build("env", say=pytest.fail)
    check = "import verifiers, importlib.util as u; print(verifiers.__version__, u.find_spec('rl'))"
    assert subprocess.check_output([verifiers_04, "-I", "-c", check], text=True) == "0.4.0 None\n"


@pytest.mark.tier(2)
def test_a_version_that_does_not_exist_is_refused_each_time():
    for _ in range(2):
        with pytest.raises(InputError, match=r"(?s)env: uv cannot install verifiers==0\.0\.99\..*no version"):
            interpreters.for_env(Env(id="e", verifiers="0.0.99")).build("env", say=print)
