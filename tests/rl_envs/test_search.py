import pytest
import torch
from transformers import AutoConfig, AutoModel

from rl import Corpus, SearchEnv
from rl_checks import models
from rl_envs import dataset
from rl_envs._search import Search

DOCUMENTS = [{"title": "pets", "text": "The cat sleeps on the sofa."}, "Shares fell sharply on Monday.", "zzzz zzzz"]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """With no layers and no positions, a text's embedding is the mean of its bytes'."""
    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model("llama", **models.TINY | {"num_hidden_layers": 0}))
    folder = tmp_path_factory.mktemp("encoder")
    model.save_pretrained(folder)
    tokenizer = models.tokenizer()
    tokenizer.pad_token = "<|im_end|>"
    tokenizer.save_pretrained(folder)
    return str(folder)


def test_keywords_need_a_word_embeddings_do_not_and_hybrid_takes_both(encoder):
    keyword, embedding, hybrid = (
        Search(Corpus(DOCUMENTS).pages, mode, encoder) for mode in ("keyword", "embedding", "hybrid")
    )
    assert keyword.search("zzz") == "No page matches."
    assert embedding.search("zzz").startswith("page 2") and hybrid.search("zzz").startswith("page 2")
    assert embedding.search("cat " + "z" * 30).startswith("page 2")
    assert hybrid.search("cat " + "z" * 30).startswith("page 0 (pets)")


@pytest.mark.tier(2)  # it downloads that model
def test_the_default_model_finds_a_page_by_its_meaning():
    search = Search(Corpus(DOCUMENTS).pages, "embedding")
    assert [search.search(query)[:6] for query in ("stock market", "kitten napping")] == ["page 1", "page 0"]


def test_the_dataset_environment_gets_the_tools_and_keeps_its_rewards(tmp_path):
    (tmp_path / "a.md").write_text("Rome is old.")
    (tmp_path / "q.csv").write_text("question,answer\nOld?,Rome\n")
    env = dataset.load_environment(str(tmp_path / "q.csv"), corpus_dir=str(tmp_path), rewards={"contains": 1})
    assert isinstance(env, SearchEnv)
    assert env.tool_map["search"]("rome") == "page 0 (a): Rome is old."
    assert "contains" in env.rubric._get_reward_func_names()
