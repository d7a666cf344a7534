"""Images through the real command: RL on each engine, SFT, an eval, an export and the page."""

import pytest
import torch
from playwright.sync_api import expect

from rl.jobs.status import id_of
from rl_core.run.folder import RunFolder
from support import vision
from support.page import CHROMIUM, browsing, served
from support.runs import assert_vllm_sampled, env, rl, rows, turns_of, write_config

ONE_TILE = {"processor": {"do_image_splitting": False}}


@pytest.fixture(scope="module", autouse=True)
def orchestrators_with_torch():
    """The fork server's have imported transformers without it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FORKSERVER_SKIPS", "orchestrator orchestrator.evals orchestrator.sft")
        yield


def assert_sampled_by(model, processor, rollouts, images_dir):
    turns = [turn for rollout in rollouts for turn in turns_of(rollout)]
    image_token = model.config.image_token_id  # transformers would take a sampled one for an image
    with torch.no_grad():
        for turn in [turn for turn in turns if image_token not in turn.prompt_ids + turn.sampled_ids][:6]:
            assert turn.logprobs == pytest.approx(
                vision.logprobs(model, processor, turn, images_dir).tolist(), abs=1e-3
            )


def train(folder, model_dir, **settings):
    settings |= {"env": [env("pictures")], "max_steps": 3, "max_seq_len": 256, "sampling": {"max_tokens": 4}}
    rl(*write_config(folder, model_dir, **settings))
    assert all(row["mismatch_kl"] < 1e-4 and row["grad_norm"] > 0 for row in rows(folder / "run/metrics.jsonl"))
    return folder / "run"


@pytest.fixture(scope="module")
def run(seeing, tmp_path_factory):
    return train(tmp_path_factory.mktemp("images"), seeing()[0], images=ONE_TILE)


def test_each_image_is_stored_once_and_a_later_one_extends_the_sequence(run):
    rollouts = rows(run / "rollouts/step_3.jsonl")
    assert len(list(run.glob("images/*"))) == 4 + 1 + 1  # the examples', the later one, and the weight-sync check's
    assert "base64" not in (run / "rollouts/step_3.jsonl").read_text()
    assert (run / rollouts[0]["prompt"][0]["content"][0]["image_url"]["url"]).is_file()
    assert {row["rollouts/rewritten"] for row in rows(run / "metrics.jsonl")} == {0}


@pytest.mark.parametrize("merge", [[], ["--merge"]])
def test_an_export_with_its_processor_is_the_model_that_an_eval_sees(merge, run, seeing, tmp_path):
    rl("export", run, *merge, "--output", tmp_path / "export")
    flags = ["-n", 2, "-r", 2, "--sampling.max-tokens", 4, "--max-seq-len", 256, "--output-dir", tmp_path / "eval"]
    rl("eval", env("pictures")["id"], "-m", tmp_path / "export" if merge else run, *flags)
    model = vision.load(tmp_path / "export") if merge else vision.load(seeing()[0], tmp_path / "export")
    processor = vision.processor_of(tmp_path / "export")
    assert processor.image_processor.do_image_splitting is False
    assert_sampled_by(model, processor, rows(next(tmp_path.glob("eval/evals/*.jsonl"))), tmp_path / "eval/images")


def test_real_vllm_agrees_with_the_trainer(seeing, on_vllm, tmp_path):
    assert_vllm_sampled(
        train(tmp_path, seeing()[0], inference=on_vllm, images={"processor": {"size": {"longest_edge": 48}}})
    )


def test_a_vllm_that_would_crash_on_one_tile_is_refused(seeing, on_vllm, tmp_path):
    arguments = write_config(tmp_path, seeing()[0], inference=on_vllm, images=ONE_TILE)
    assert "crashes on an image that is one tile" in rl(*arguments, status=2).stderr


@pytest.mark.tier(3)
@pytest.mark.parametrize(("kind", "lora"), [("qwen3_5", True), ("qwen2_5_vl", False), ("idefics3", False)])
def test_other_families_and_all_weights_train(kind, lora, seeing, tmp_path):
    run = train(tmp_path, seeing(kind)[0], images={}, lora={"enabled": lora}, learning_rate=1e-3)
    rl("export", run, "--merge", "--output", tmp_path / "export")
    assert type(vision.load(tmp_path / "export")) is type(vision.load(seeing(kind)[0]))


def test_sft_has_the_loss_that_transformers_gives_a_table_of_images(seeing, tmp_path):
    model_dir, _ = seeing("qwen3_vl")
    (tmp_path / "one.png").write_bytes(vision.picture(1))
    (tmp_path / "data.csv").write_text("image,prompt,completion\none.png,What?,noise\n")
    flags = ["--sft.data", tmp_path / "data.csv", "--max-steps", 1, "--batch-size", 1, "--max-seq-len", 256]
    rl("sft", "--model", model_dir, *flags, "--output-dir", tmp_path / "run")

    content = [{"type": "image", "path": str(tmp_path / "one.png")}, {"type": "text", "text": "What?"}]
    chat = [{"role": "user", "content": content}, {"role": "assistant", "content": [{"type": "text", "text": "noise"}]}]
    inputs = vision.processor_of(model_dir).apply_chat_template(
        chat, tokenize=True, return_dict=True, return_tensors="pt"
    )
    labels = torch.full_like(inputs["input_ids"], -100)
    labels[0, -7:-1] = inputs["input_ids"][0, -7:-1]  # five letters, and the end of the turn
    expected = vision.load(model_dir)(**inputs, labels=labels).loss.item()
    assert rows(tmp_path / "run/metrics.jsonl")[0]["loss"] == pytest.approx(expected, abs=1e-4)


def test_a_model_without_a_tower_refuses_images(tiny, tmp_path):
    assert "the model sees none" in rl(*write_config(tmp_path, tiny(), env=[env("pictures")]), status=2).stderr


@pytest.mark.skipif(not CHROMIUM, reason="it needs Chromium")
def test_the_page_shows_the_pictures(run, tmp_path):
    (tmp_path / "outputs").mkdir()
    (tmp_path / "outputs/seeing").symlink_to(run)
    with served(tmp_path) as link, browsing(link) as page:
        page.goto(link)
        page.evaluate(f"location.hash = '#/run/{id_of(RunFolder(tmp_path / 'outputs/seeing'))}/rollouts/1/1'")
        expect(page.locator("img.picture").first).to_have_js_property("naturalWidth", 40)
        assert page.locator("img.picture").count() > 1
