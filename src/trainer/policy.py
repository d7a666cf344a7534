"""The model with its adapter, as a function from token sequences to the logprobs of their sampled tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from rl_core.config import Lora, Sampling
from rl_core.errors import InputError, suggest
from trainer.attention import PACKED
from trainer.logprobs import chunked_logprobs, token_logprobs
from trainer.packing import TokenSequence


class Policy(nn.Module):
    """It starts on the plain path: a padded row for each sequence, and the model's own head."""

    def __init__(self, model_dir: str, lora: Lora, dtype: torch.dtype, device: torch.device, seed: int) -> None:
        super().__init__()
        model = AutoModelForCausalLM.from_pretrained(model_dir, dtype=dtype)
        if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # SDPA would drop the cap
        self._plain_attention = model.config._attn_implementation
        torch.manual_seed(seed)  # every rank must start from the same adapter
        settings = LoraConfig(
            task_type="CAUSAL_LM",
            r=lora.r,
            lora_alpha=int(lora.alpha) if float(lora.alpha).is_integer() else lora.alpha,
            lora_dropout=lora.dropout,
            target_modules=_targets(model, lora.target_modules),
        )
        self.lora_config = get_peft_model(model, settings).peft_config["default"]  # adapts in place, in fp32
        self.model = model.eval()  # the sampler has no dropout, so the base must have none
        self.device = device
        self.packed = False
        self.chunked = False

    @property
    def blocks(self) -> list[nn.Module]:
        return _blocks(self.model)

    def adapter(self) -> dict[str, nn.Parameter]:
        """The trained parameters, under PEFT's names for them on disk."""
        return {
            "base_model." + name.replace(".default.", "."): parameter
            for name, parameter in self.named_parameters()
            if parameter.requires_grad
        }

    def set_packed(self, packed: bool) -> None:
        self.packed = packed
        self.model.set_attn_implementation(PACKED if packed else self._plain_attention)

    def enable_dropout(self) -> None:
        for name, module in self.named_modules():
            if name.endswith("lora_dropout"):
                module.train()

    def forward(self, sequences: Sequence[TokenSequence], sampling: Sampling) -> tuple[Tensor, Tensor]:
        """Logprobs and entropies, in fp32, of the sequences' sampled tokens end to end."""
        inputs, starts = self._lay_out([sequence.inputs for sequence in sequences])
        predicting = self._tensor(
            [start + at - 1 for start, sequence in zip(starts, sequences, strict=True) for at in sequence.sampled]
        )
        tokens = self._tensor([sequence.ids[at] for sequence in sequences for at in sequence.sampled])
        if not self.chunked:
            logits = self.model(**inputs, use_cache=False).logits
            return token_logprobs(logits.flatten(0, 1)[predicting].float(), tokens, sampling)
        hidden = self.model.base_model(**inputs, use_cache=False).last_hidden_state.flatten(0, 1)[predicting]
        head = self.model.get_output_embeddings()
        return chunked_logprobs(hidden, head, self.model.config.get_text_config(), tokens, sampling)

    def _lay_out(self, rows: list[list[int]]) -> tuple[dict[str, Any], list[int]]:
        """The model's inputs, and where each sequence starts among their flattened positions."""
        lengths = [len(row) for row in rows]
        if self.packed:
            positions = [position for length in lengths for position in range(length)]
            inputs = {
                "input_ids": self._tensor([[token for row in rows for token in row]]),
                "position_ids": self._tensor([positions]),
                "packed_lengths": lengths,
            }
            return inputs, [index for index, position in enumerate(positions) if position == 0]
        width = max(lengths)  # padding on the right needs no mask: no real token comes after it
        padded = self._tensor([row + [0] * (width - len(row)) for row in rows])
        return {"input_ids": padded}, [index * width for index in range(len(rows))]

    def _tensor(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)


def _blocks(model: Any) -> list[nn.Module]:
    """The text model's layers. A vision tower's are left alone."""
    count = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return list(module)
    raise InputError(f"model: cannot find the {count} layers of {type(model).__name__}.")


def _targets(model: Any, wanted: list[str] | None) -> list[str]:
    inside = {module for block in _blocks(model) for module in block.modules()}
    linear = [name for name, layer in model.named_modules() if layer in inside and type(layer) in (nn.Linear, Conv1D)]
    if wanted in (None, ["all-linear"]):
        return linear
    targets = []
    for ending in wanted or ():
        matches = [name for name in linear if f".{name}".endswith(f".{ending}")]
        if not matches:
            cure = suggest(ending, {name.rpartition(".")[2] for name in linear})
            raise InputError(f'lora.target_modules: the model\'s blocks have no linear layer "{ending}". {cure}')
        targets += matches
    return targets
