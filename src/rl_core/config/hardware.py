"""The settings that say where a run goes, and not what it learns. The docstrings are the text of `rl --help`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rl_core.config.section import Count, Section, Text, Texts, conflict


class Trainer(Section):
    ranks: Count | None = None
    """FSDP2 processes on a machine, one for each GPU. Unset: as `rl plan` shows."""
    machines: int = Field(0, ge=0, le=1024)
    """Machines of the trainer's own. 0: it shares one with inference, or has one if inference.machines is set."""
    copies: Count = 1
    """Shard the model this many times, each over an equal share of the ranks. More memory, and less traffic."""
    cpu_offload: bool = False
    """Keep the weights' shards and the optimizer in host memory. It is slower."""
    micro_batch_tokens: Count | None = None
    """Tokens in one forward pass. It changes memory and speed, never the gradient. Unset: as `rl plan` shows."""
    share_prefixes: bool = True
    """Compute the tokens that rollouts share once. The gradient is the same either way."""


class Inference(Section):
    backend: Literal["auto", "vllm", "embedded"] = "auto"
    """One of "vllm", "embedded" and "auto": vLLM on CUDA in 16 bits or with `python` or `args`, else embedded."""
    replicas: int | None = Field(None, ge=1, le=64)
    """Servers on a machine, each with the whole model. Unset: as `rl plan` shows."""
    tensor_parallel: Count | None = None
    """GPUs of each vLLM replica. Unset: the fewest that hold the model and a useful cache."""
    machines: int = Field(0, ge=0, le=1024)
    """Machines of inference's own. 0: it shares one with the trainer, or has one if trainer.machines is set."""
    python: Text | None = None
    """The interpreter that has vLLM. Unset: this one."""
    args: Texts = []
    """Extra flags for vLLM, such as ["--max-num-seqs", "128"]. They win over ours."""
    url: Annotated[str, Field(pattern=r"^https?://")] | None = None
    """Attach to this running server and start none. It must be able to read the run folder."""

    @model_validator(mode="after")
    def _one_server(self) -> Self:
        for key in ("replicas", "machines"):
            if getattr(self, key) and self.url:
                raise conflict(f"inference.{key} is for starting servers, but inference.url starts none", key, "url")
        for key in ("python", "args", "tensor_parallel"):
            if getattr(self, key) and (self.url or self.backend == "embedded"):
                other = "url" if self.url else "backend"
                reason = "inference.url starts no server" if self.url else 'inference.backend is "embedded"'
                raise conflict(f"inference.{key} is for starting vLLM, but {reason}. Remove one of them", key, other)
        return self


class Slurm(Section):
    gpus: int = Field(1, ge=0)
    """On each machine. The presence of [slurm] makes `rl` submit the run as a batch job."""
    partition: Text | None = None
    """Unset: the cluster's default."""
    account: Text | None = None
    """Unset: your default."""
    time: Annotated[str, Field(pattern=r"^(\d+-)?\d+(:\d+){0,2}$")] | None = None
    """The job's time limit, such as "12:00:00". Shortly before it, the job saves and queues itself again."""
    args: Texts = []
    """Extra flags for sbatch, such as ["--mem=0"]. They win over ours."""


class K8s(Section):
    image: Text | None = None
    """For `rl k8s`: an image built from Tercet's Dockerfile."""
    gpus: int = Field(1, ge=0)
    """Of each pod that trains or samples."""
    claim: Text | None = None
    """An existing PersistentVolumeClaim for runs and models. Unset: a new one."""
    storage_gib: Count = 200
    """The size of a new claim."""
    storage_class: Text | None = None
    """The class of a new claim. With several machines it must offer ReadWriteMany. Unset: the cluster's default."""
