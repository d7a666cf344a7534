"""A worker extension for vLLM's CPU build, whose expert kernel lacks two things that the GPU's have.

With it the kernel is used beside adapters on other layers, and packs reloaded weights again. Names, loading and
adapters stay vLLM's own.
"""

from dataclasses import replace

from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method

select, set_up = method.select_unquantized_moe_backend, method.UnquantizedFusedMoEMethod._setup_kernel


def set_up_again(self, *arguments, **keywords):
    self.moe_kernel = None
    set_up(self, *arguments, **keywords)


method.select_unquantized_moe_backend = lambda moe_config: select(replace(moe_config, is_lora_enabled=False))
method.UnquantizedFusedMoEMethod._setup_kernel = set_up_again


class Extension:
    pass
