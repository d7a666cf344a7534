"""Scores an adapter on a task's held-out examples in plain transformers + PEFT, greedily."""

from statistics import fmean

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from rl_core.prefixes import common_prefix_length

BATCH_SIZE = 70


@torch.no_grad()
def plain_reward(model_name, nf4, adapter, task):
    """Returns the mean reward. Without an adapter, it is the base model's."""
    tokenizer = AutoTokenizer.from_pretrained(model_name, padding_side="left")
    if nf4:
        in_4_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
        model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32, quantization_config=in_4_bits)
        model = model.dequantize()
    else:
        model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    if adapter:
        model = PeftModel.from_pretrained(model, adapter).merge_and_unload()

    _, held_out = task.examples()
    rewards = []
    for start in range(0, len(held_out), BATCH_SIZE):
        examples = held_out[start : start + BATCH_SIZE]
        chats = [list(example["prompt"]) for example in examples]
        turns = [_reply(model, tokenizer, chats, task.max_tokens)]
        for follow_ups in zip(*map(_follow_ups, examples), strict=True):
            for chat, reply, follow_up in zip(chats, turns[-1], follow_ups, strict=True):
                chat += [{"role": "assistant", "content": reply}, {"role": "user", "content": follow_up}]
            turns.append(_reply(model, tokenizer, chats, task.max_tokens))
        rewards += [task.score(list(replies), example) for example, *replies in zip(examples, *turns, strict=True)]
    return fmean(rewards)


def _follow_ups(example):
    """Returns the user's later messages, which only the sorting task has."""
    names_by_turn = (example.get("info") or {}).get("names", [])
    return [f"Add: {', '.join(names)}" for names in names_by_turn[1:]]


def _reply(model, tokenizer, chats, max_tokens):
    """The worked examples that begin every prompt are computed once, and the padding follows them."""
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    shared = prompts[0][: min(common_prefix_length(prompts[0], prompt[:-1]) for prompt in prompts)]
    cache = model(torch.tensor([shared]), logits_to_keep=1).past_key_values
    cache.batch_repeat_interleave(len(prompts))

    rests = tokenizer.pad({"input_ids": [prompt[len(shared) :] for prompt in prompts]}, return_tensors="pt")
    beginnings = torch.tensor([shared] * len(prompts))
    ids = torch.cat([beginnings, rests["input_ids"]], dim=1)
    mask = torch.cat([torch.ones_like(beginnings), rests["attention_mask"]], dim=1)
    output = model.generate(ids, attention_mask=mask, past_key_values=cache, max_new_tokens=max_tokens, do_sample=False)
    return tokenizer.batch_decode(output[:, ids.shape[1] :], skip_special_tokens=True)
