"""These tables say where a run goes: its devices, its servers and its cluster. They do not change what it learns."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rl_core.config.section import Count, Section, Text, Texts, Version, conflict

SLURM_TIME = r"^(\d+-)?\d+(:\d+){0,2}$"  # MINUTES, HOURS:MM:SS or DAYS-HH:MM:SS


class TrainerSettings(Section):
    ranks: Count | None = None
    """The number of FSDP2 processes on each machine, one for each GPU. Unset: as `rl plan` shows."""
    machines: int = Field(0, ge=0, le=1024)
    """The number of machines (nodes) for the trainer alone.
    0: it shares one with inference, or has one to itself if inference.machines is set."""
    copies: Count = 1
    """HSDP: keep this many copies of the model, each sharded over an equal share of the ranks.
    More copies take more memory, and cause less traffic."""
    cpu_offload: bool = False
    """Keep the shards of the weights and the optimizer's state in host memory. It is slower."""
    micro_batch_tokens: Count | None = None
    """The number of tokens in one forward pass. It changes memory, speed and the need for activation checkpointing
    (gradient checkpointing), but never the gradient. Unset: as `rl plan` shows."""
    share_prefixes: bool = True
    """Compute a prefix that rollouts share, such as their prompt, only once. The gradient is the same either way."""


class Inference(Section):
    """The [inference] table says which servers to start, or which running server to attach to."""

    backend: Literal["auto", "vllm", "embedded"] = "auto"
    """The inference engine: "vllm", "embedded" or "auto".
    "auto" is vLLM on CUDA in 16 bits, or if `version`, `python` or `args` is set, and otherwise the embedded engine."""
    replicas: int | None = Field(None, ge=1, le=64)
    """The number of servers on each machine (data parallelism), each with all weights. Unset: as `rl plan` shows."""
    tensor_parallel: Count | None = None
    """The number of GPUs for each vLLM replica. Unset: the fewest that hold the model and a useful KV cache."""
    machines: int = Field(0, ge=0, le=1024)
    """The number of machines (nodes) for inference alone.
    0: it shares one with the trainer, or has one to itself if trainer.machines is set."""
    take_turns: bool | None = None
    """Have inference sleep while the trainer steps, and the trainer leave the GPU while inference samples.
    It needs LoRA, one rank and one replica. Unset: only if both do not fit at once."""
    version: Version | None = None
    """The version of vLLM, such as "0.36.0", which uv installs apart and caches. Unset: the one beside Tercet."""
    python: Text | None = None
    """The Python interpreter that has vLLM. Unset: the one that runs Tercet."""
    args: Texts = []
    """Extra flags for vLLM, such as ["--max-num-seqs", "128"]. They override Tercet's."""
    url: Annotated[str, Field(pattern=r"^https?://")] | None = None
    """Attach to this running server, and start none. It must be able to read the run folder."""

    @model_validator(mode="after")
    def _check_url_starts_no_server(self) -> Self:
        for key in ("replicas", "machines", "take_turns"):
            if getattr(self, key) and self.url:
                raise conflict(f"inference.{key} is for starting servers, but inference.url starts none", key, "url")
        return self

    @model_validator(mode="after")
    def _check_one_vllm(self) -> Self:
        if self.version and self.python:
            message = "inference.version has an interpreter made, and inference.python names one. Keep one"
            raise conflict(message, "version", "python")
        return self

    @model_validator(mode="after")
    def _check_vllm_keys_apply(self) -> Self:
        if self.url:
            other_key = "url"
            reason = "inference.url starts no server"
        elif self.backend == "embedded":
            other_key = "backend"
            reason = 'inference.backend is "embedded"'
        else:
            return self
        for key in ("version", "python", "args", "tensor_parallel"):
            if getattr(self, key):
                message = f"inference.{key} is for starting vLLM, but {reason}. Remove one of them"
                raise conflict(message, key, other_key)
        return self


class Slurm(Section):
    gpus: int = Field(1, ge=0)
    """The number of GPUs on each machine. The presence of [slurm] makes `rl` submit the run as a batch job."""
    partition: Text | None = None
    """The partition to submit to. Unset: the cluster's default."""
    account: Text | None = None
    """The account to charge. Unset: your default."""
    time: Annotated[str, Field(pattern=SLURM_TIME)] | None = None
    """The job's time limit, such as "12:00:00". Shortly before it, the job saves and requeues itself."""
    args: Texts = []
    """Extra flags for sbatch, such as ["--mem=0"]. They override Tercet's."""


class K8s(Section):
    image: Text | None = None
    """The container image for `rl k8s`, built from Tercet's Dockerfile."""
    gpus: int = Field(1, ge=0)
    """The number of GPUs for each pod that trains or samples."""
    claim: Text | None = None
    """An existing PersistentVolumeClaim for runs and models. Unset: a new one."""
    storage_gib: Count = 200
    """The size of a new claim, in GiB."""
    storage_class: Text | None = None
    """The storage class of a new claim. Several machines need ReadWriteMany. Unset: the cluster's default."""
