"""The page with what lies outside Tercet: GPUs, the Hub, and a model that really searches."""

import json
import os
import re

import pytest
import torch
from playwright.sync_api import expect
from transformers import AutoModelForCausalLM

from orchestrator.chat.template import ChatTemplate
from orchestrator.worker.protocol import TurnRequest
from rl import Run
from rl_checks import models, shapes
from rl_envs import dataset
from support.page import opened, show
from support.runs import TASK, rl, write_config
from support.stand_ins import json_server

pytestmark = pytest.mark.tier(3)
# Another program holds all but 1 GiB of the GPU.
NVIDIA_SMI = """#!/bin/sh
case "$*" in
    *utilization*) echo '0, 87 %, 23000 MiB, 24576 MiB' ;;
    *) echo '0, GPU-a, One, 24576, 1024, 8.9, 580.1' ;;
esac
"""
CALL = '<tool_call>{"name":"search","arguments":{"query":"rome"}}</tool_call><|im_end|>'
TABLE = "question,answer\nOld?,Rome\n"


def with_draft(page, **draft):
    page.evaluate("draft => sessionStorage.setItem('tercet-draft-1', draft)", json.dumps(draft))
    page.reload()


def test_a_job_waits_for_a_busy_gpu_and_a_running_one_shows_its_load(tiny, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(NVIDIA_SMI)
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    large = shapes.write_config("Qwen2.5-1.5B", tmp_path / "large")
    with opened(tmp_path) as page:

        def submit(*flags):
            done = rl("submit", *flags, "--json", variables={"CUDA_VISIBLE_DEVICES": "0"})
            return Run(json.loads(done.stdout)["id"])

        on_gpu = submit("--model", large, "--env.0.id", TASK, "--output-dir", tmp_path / "queued")
        on_cpu = submit(*write_config(tmp_path, tiny(), {"seconds": 600}, device="cpu"))
        try:
            show(page, "run", on_gpu.id)
            expect(page.get_by_text("waiting for other programs to free the GPUs")).to_be_visible()
            page.get_by_role("button", name="Stop").click()
            expect(page.get_by_role("button", name="Resume")).to_be_visible()
            show(page, "run", on_cpu.id)
            expect(
                page.get_by_text(re.compile(r"CPU [1-9]\d*% busy .* GPU 0: 87 % busy, 23000 MiB of"))
            ).to_be_visible()
        finally:
            on_gpu.stop()
            on_cpu.stop()


def test_a_model_that_the_hub_refuses_is_explained(tmp_path, monkeypatch):
    with json_server(lambda *_: (401, {"error": "Access to this model is restricted"})) as url:
        for name, value in {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        with opened(tmp_path) as page:
            with_draft(page, source="environment", environment=TASK, model="someone/gated")
            show(page, "new", "launch")
            page.get_by_role("button", name="Smoke test").click()
            expect(page.locator(".smoke .bad")).to_contain_text("a gated model needs HF_TOKEN")
            page.get_by_role("button", name="Launch").click()
            expect(page.get_by_role("button", name="Resume")).to_be_visible()
            expect(page.locator("main .bad")).to_contain_text('model "someone/gated" is no folder')


@pytest.fixture(scope="module")
def searcher(tmp_path_factory):
    """A tiny model, taught to answer the table's question with a search."""
    folder = models.build("qwen3", tmp_path_factory.mktemp("searcher"), initializer_range=0.05)
    (folder / "a.csv").write_text(TABLE)
    (folder / "a.md").write_text("Rome")
    environment = dataset.load_environment(str(folder / "a.csv"), corpus_dir=str(folder))
    tools = [{"type": "function", "function": tool.model_dump(exclude={"strict"})} for tool in environment.tool_defs]
    chat = ChatTemplate(str(folder))
    prompt = chat.prompt_ids(TurnRequest(0, 0, 0, environment.get_dataset()[0]["prompt"], tools), [], None)
    ids = torch.tensor([prompt + chat.text_ids(CALL)])
    model = AutoModelForCausalLM.from_pretrained(folder)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(200):
        model(ids, labels=ids.masked_fill(torch.arange(ids.shape[1]) < len(prompt), -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("mode", ["embedding", "hybrid"])
def test_a_smoke_test_shows_what_a_model_finds_with_the_search_tools(mode, searcher, tmp_path):
    with opened(tmp_path) as page:
        with_draft(page, model=str(searcher), searchMode=mode, maxTurns=2, maxTokens=90, maxSeqLen=2048)
        for step, label, files in (
            ("dataset", "File", {"a.csv": TABLE}),
            ("search", "Documents", {"italy.md": "The capital of Italy is ancient.", "pets.md": "Cats sleep."}),
        ):
            show(page, "new", step)
            uploads = [
                {"name": name, "mimeType": "text/plain", "buffer": text.encode()} for name, text in files.items()
            ]
            page.get_by_label(re.compile(f"^{label}")).set_input_files(uploads)
            expect(page.get_by_text(list(files)[-1])).to_be_visible()
        show(page, "new", "launch")
        page.get_by_role("button", name="Smoke test").click()
        expect(page.get_by_text(re.compile(r"[1-9]\d* of \d+ rollouts called a tool"))).to_be_visible(timeout=180_000)
        found = page.locator(".smoke .completion", has_text='search({"query": "rome"})').first
        expect(found.locator(".soft:text-is('tool') + .text").first).to_have_text(re.compile(r"^page \d \(italy\)"))
