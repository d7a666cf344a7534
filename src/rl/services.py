"""The command and the variables of each service."""

import os
import shutil
import sys
from dataclasses import dataclass

from inference import vllm
from rl.devices import Gpu
from rl.models import Model
from rl.placement import Placement
from rl_core.config import Config
from rl_core.service import Launch

PYTHON = [sys.executable, "-P", "-m"]  # -P: a user's own trainer.py must not shadow ours


@dataclass
class Service:
    command: list[str]
    variables: dict[str, str]


def services(config: Config, launch: Launch, placement: Placement, model: Model) -> dict[str, Service]:
    torchrun = [
        *("torch.distributed.run", "--nproc-per-node", str(placement.ranks), "--local-addr", "127.0.0.1"),
        # Through files: torchrun's TCP store would listen on every interface.
        *(
            "--rdzv-backend",
            "c10d",
            "--rdzv-conf",
            "store_type=file",
            "--rdzv-endpoint",
            f"{launch.socket_dir}/torchrun",
        ),
        *("--log-dir", f"{launch.socket_dir}/torchrun-logs", "--no-python"),
    ]
    found = {
        "orchestrator": Service([*PYTHON, "orchestrator", str(launch.file)], {}),
        "trainer": Service(
            [*PYTHON, *torchrun, *PYTHON, "trainer", str(launch.file)],
            _confine(placement.trainer_gpus, placement.trainer_threads) | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
        ),
    }
    if not placement.ranks:
        found = {"orchestrator": Service([*PYTHON, "orchestrator.evaluate", str(launch.file)], {})}
    gpus = placement.inference_gpus
    variables = _confine(gpus, placement.inference_threads)
    if placement.backend == "embedded":
        found["inference"] = Service([*PYTHON, "inference", str(launch.file)], variables)
    elif placement.backend == "vllm":
        share = placement.inference_bytes / gpus[0].total_bytes if gpus else 0
        command = vllm.command(config, launch, len(gpus), share, model.multimodal)
        defaults = {name: value for name, value in vllm.variables(len(gpus)).items() if name not in os.environ}
        # vLLM runs tools, such as ninja, that are installed beside its interpreter.
        tools = os.path.dirname(os.path.abspath(shutil.which(command[0]) or command[0]))
        path = {"PATH": os.pathsep.join([tools, os.environ.get("PATH", os.defpath)])}
        found["inference"] = Service(command, defaults | variables | path)
    return found


def _confine(gpus: list[Gpu], threads: int) -> dict[str, str]:
    return {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": ",".join(str(gpu.index) for gpu in gpus),
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
    }
