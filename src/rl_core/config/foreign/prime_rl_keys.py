"""These tables say what each of prime-rl's keys means here. `prime_rl.py` applies them.

prime-rl spells some keys differently in different versions, so several may have one meaning.
"""

# A file that has one of these is prime-rl's. So is one whose `model` is a table.
TELLTALE = (
    *("orchestrator", "seq_len", "ckpt", "deployment", "monitors", "weight_broadcast", "data", "optim", "scheduler"),
    *("trainer.model", "trainer.optim", "trainer.scheduler", "trainer.loss", "inference.vllm", "inference.model"),
    "inference.gpu_memory_utilization",
)

RENAMED = {
    "max_steps": "max_steps",
    "output_dir": "output_dir",
    "run.name": "name",
    "seq_len": "max_seq_len",
    "max_async_level": "max_staleness",
    "orchestrator.max_steps": "max_steps",
    "orchestrator.seq_len": "max_seq_len",
    "orchestrator.seed": "seed",
    "orchestrator.model.name": "model",
    "orchestrator.batch_size": "batch_size",
    "orchestrator.group_size": "rollouts_per_example",
    "orchestrator.rollouts_per_example": "rollouts_per_example",
    "orchestrator.renderer.enable_thinking": "sampling.enable_thinking",
    "renderer.enable_thinking": "sampling.enable_thinking",
    "inference.model.name": "model",
    "inference.vllm.model": "model",
    "ckpt.interval": "checkpoints.interval",
    "ckpt.keep_last": "checkpoints.keep_last",
    "ckpt.keep_interval": "adapters.interval",
    "deployment.num_train_nodes": "trainer.machines",
    "deployment.num_nodes": "trainer.machines",
    "deployment.num_infer_nodes": "inference.machines",
    "slurm.partition": "slurm.partition",
    "slurm.account": "slurm.account",
    "slurm.time": "slurm.time",
    "data.name": "sft.data",
    "data.seq_len": "max_seq_len",
    "data.batch_size": "batch_size",
    "data.seed": "seed",
}
# These are under [trainer] in a file for RL, and at the top in one for SFT.
TRAINER = {
    "max_steps": "max_steps",
    "model.name": "model",
    "model.seq_len": "max_seq_len",
    "model.trust_remote_code": "trust_remote_code",
    "model.fsdp_cpu_offload": "trainer.cpu_offload",
    "model.lora.rank": "lora.r",
    "model.lora.alpha": "lora.alpha",
    "model.lora.dropout": "lora.dropout",
    "model.lora.target_modules": "lora.target_modules",
    "tokenizer.chat_template": "chat_template",
    "optim.lr": "learning_rate",
    "optim.weight_decay": "optimizer.weight_decay",
    "optim.max_norm": "optimizer.max_grad_norm",
    "scheduler.warmup_steps": "optimizer.warmup_steps",
}
SAMPLING = {
    "max_completion_tokens": "max_tokens",
    "max_tokens": "max_tokens",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
}
EVAL = {
    "interval": "interval",
    "num_examples": "num_examples",
    "group_size": "rollouts_per_example",
    "rollouts_per_example": "rollouts_per_example",
}
LOSS_ARGS = {
    "ipo": {"eps": "max_move", "ipo_threshold": "max_move", "kl_tau": "penalty"},
    "dppo": {"dppo_mask_low": "max_move", "dppo_mask_high": "max_move", "kl_tau": "penalty"},
}
# Tercet lacks these settings, but does what they do at this value.
AS_HERE = {
    "optim.type": "adamw",
    "scheduler.type": "constant",
    "loss.adv_tau": 1,
    "data.type": "sft",
    "data.shuffle": True,
    "data.loss_mask.assistant": True,
    "data.loss_mask.system": False,
    "data.loss_mask.user": False,
    "data.loss_mask.tool": False,
}

# These only tune prime-rl's machinery. Each may also be under [trainer] or [orchestrator].
MACHINERY = (
    *("log", "heartbeat", "gc", "weight_broadcast", "rollout_transport", "deployment", "clean_output_dir"),
    *("dist_timeout_seconds", "matmul_precision", "loss_impl", "slurm.job_name", "monitors.file"),
    *("ckpt.weights", "wandb.log_extras", "monitors.wandb.log_extras", "renderer.name"),
    *("concurrency", "oversampling_factor", "max_inflight_*", "max_concurrent", "*.max_retries", "*.pool"),
    *("model.impl", "model.attn", "model.compile", "model.ac", "model.ac_offloading", "model.fus*", "model.moe*"),
    *("model.ep*", "model.cp*", "model.tp", "model.dp_replicate", "model.reshard_after_forward", "model.*offload"),
    *("model.lora.name", "data.micro_batch_size", "data.pack_function"),
    *("inference.server", "inference.parallel", "inference.deployment", "inference.router", "inference*parallel_size*"),
    *("inference*.gpu_memory_utilization", "inference*.enforce_eager", "inference*_parser", "inference*.max_model_len"),
    *("inference*.enable_*", "inference*.max_num_*", "inference*.max_*lora*", "inference*.api_server_count"),
)
# An empty table turns its feature on. Here these are always on.
ALWAYS_ON = ("ckpt", "inference", "inference.vllm", "trainer", "orchestrator")
HINTS = {
    "ckpt.resume_step": "Remove it, and continue a run of Tercet's with --resume.",
    "*scheduler.type": 'Remove it. optimizer.decay = "linear" or "cosine" falls to 0 over the whole run.',
    "*algo.type": "Remove it. docs/guides/algorithms.md lists those that Tercet has.",
    "*curriculum": "Remove it. [buffer] can set easy and hard examples aside.",
    "*buffer": "Remove it. Tercet's own [buffer] can set easy and hard examples aside.",
    "*source.*.sampling": "Remove it. Here all environments share one [sampling].",
}
# Tercet bundles environments of its own under these names. An owner in the id has it say when one stands in.
HUB_ENVIRONMENTS = ("alphabet-sort", "gsm8k", "math-python", "reverse-text", "wiki-search", "wordle")
