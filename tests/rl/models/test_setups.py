"""Which template, how many bits and which images a model gets, and what an adapter brings with it."""

import json
import shutil

import pytest

from orchestrator.chat.template import ChatTemplate
from orchestrator.worker.protocol import Reply, TurnRequest
from rl.models.model_info import describe_model
from rl.models.setups import trained_setup, with_chat_template, with_setup
from rl.models.start import resolve_start
from rl_checks import models
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.model.setup import PLAIN_TEMPLATE, ModelSetup

USER = {"role": "user", "content": "Hi"}


def config(model="m", **settings):
    return Config(model=str(model), env=[{"id": "e"}], max_seq_len=64, **settings)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return models.build("llama", tmp_path_factory.mktemp("base"), template=None)


def template_of(model_dir, trained=None, **settings):
    model = describe_model(str(model_dir), 64)
    return with_chat_template(model, config(**settings), ModelSetup(trained)).setup.chat_template


def test_the_config_comes_before_the_weights_and_those_before_the_model(base, tiny, tmp_path):
    (file := tmp_path / "mine.jinja").write_text("\ufeff{{ messages }}\r\n", encoding="utf-16-le")
    assert template_of(tiny()) is None
    assert template_of(base) == PLAIN_TEMPLATE
    assert template_of(tiny(), trained="theirs") == "theirs"
    assert template_of(base, trained="theirs", chat_template=str(file)) == "{{ messages }}\n"
    assert template_of(base, chat_template=str(tiny())) == models.CHATML
    assert template_of(base, chat_template="none") == ""


@pytest.mark.parametrize(
    ("name", "error"),
    [("mine.jinja", "no such file"), ("{{ messages }}", "name the file"), (None, "holds no chat template")],
)
def test_a_template_that_is_none_is_refused(name, error, base):
    with pytest.raises(InputError, match=error):
        template_of(base, chat_template=name or str(base))


@pytest.mark.parametrize(
    ("template", "sampled", "added"),
    [
        (PLAIN_TEMPLATE, " 4\n\nUser:", " Hi\n\nAssistant:"),
        (PLAIN_TEMPLATE, " 4<|im_end|>", "\n\nUser: Hi\n\nAssistant:"),
        (
            models.CHATML.replace("im_end", "unknown"),
            "4<|unknown|>",
            "\n<|im_start|>user\nHi<|unknown|>\n<|im_start|>assistant\n",
        ),
    ],
)
def test_a_turn_ends_at_text_where_the_template_has_no_token_for_that(template, sampled, added, base):
    chat = ChatTemplate(str(base), setup=ModelSetup(template))
    assert any(map(sampled.endswith, chat.stop_strings([USER]))) or chat.text_ids(sampled)[-1] in chat.stop_ids
    request = TurnRequest(0, 0, 0, [USER])
    prompt, ids = chat.prompt_ids(request, [], None), chat.text_ids(sampled)
    reply = Reply(0, chat.parse_reply(request, prompt, ids), "stop", prompt, ids)
    assert reply.message["content"] == "4"
    later = chat.prompt_ids(TurnRequest(1, 0, 0, [USER, reply.message, USER]), [(request, reply)], None)
    assert chat.decode(later) == chat.decode(prompt) + sampled + added


def test_an_adapter_brings_its_shape_and_as_the_model_also_its_base(tiny, adapter):
    for settings in (config(tiny("llama"), start_from=str(adapter())), config(adapter())):
        resolved, weights = resolve_start(settings)
        assert (resolved.model, resolved.lora.r, resolved.lora.alpha, weights) == (
            str(tiny("llama")),
            4,
            8,
            str(adapter()),
        )
    only_attention, _ = resolve_start(config(adapter("qwen3_moe")))
    assert only_attention.lora.target_modules == ["k_proj", "o_proj", "q_proj", "v_proj"]
    with pytest.raises(InputError, match=r"has lora\.r = 4"):
        resolve_start(config(adapter(), lora={"r": 16}))


def test_4_bits_follow_from_the_config_the_weights_or_the_files(tiny, tmp_path):
    def is_nf4(model_dir, trained=False, **settings):
        return with_setup(describe_model(str(model_dir), 64), config(**settings), ModelSetup(nf4=trained)).setup.nf4

    def quantised(**settings):
        stored = json.loads((tiny() / "config.json").read_text()) | {"quantization_config": settings}
        (tmp_path / "config.json").write_text(json.dumps(stored))
        return tmp_path

    assert [is_nf4(tiny()), is_nf4(tiny(), True), is_nf4(tiny(), True, quantization="none")] == [False, True, False]
    assert is_nf4(quantised(quant_method="bitsandbytes", load_in_4bit=True, bnb_4bit_quant_type="nf4"))
    with pytest.raises(InputError, match="quantised with awq"):
        is_nf4(quantised(quant_method="awq"))
    with pytest.raises(InputError, match="Use LoRA"):
        is_nf4(tiny(), quantization="nf4", lora={"enabled": False})
    with pytest.raises(InputError, match="mixture of experts"):
        is_nf4(tiny("qwen3_moe"), quantization="nf4")


def test_a_vision_model_sees_images_and_qwen35_only_if_asked(seeing, tiny):
    def settings_of(model_dir, **settings):
        return with_setup(describe_model(str(model_dir), 64), config(**settings), ModelSetup()).setup.image_settings

    assert [settings_of(seeing()[0]), settings_of(seeing()[0], images={"enabled": False})] == [{}, None]
    assert [settings_of(tiny("qwen3.5-vl")), settings_of(tiny("qwen3.5-vl"), images={})] == [None, {}]
    with pytest.raises(InputError, match="is of type llama"):
        settings_of(tiny(), images={})


def test_a_model_that_tercet_trained_in_full_brings_its_set_up(base, tmp_path):
    ModelSetup(chat_template="").save(trained := shutil.copytree(base, tmp_path / "final"))
    assert trained_setup(None, str(trained)).chat_template == ""
    assert trained_setup(None, str(base)) == ModelSetup()


@pytest.mark.parametrize(
    ("turn", "stop"),
    [
        ("### {{ m.role }}:\n{{ m.content }}\n\n", ["\n### user:"]),
        ("{{ m.role }}: {{ m.content }}.\n", [".\nuser:"]),
        ("{{ m.content }} [END]\n", ["[END]"]),
        ("{{ m.content }}{{ eos_token }}", []),
    ],
)
def test_a_template_of_ones_own_ends_a_reply_at_a_text_that_is_sure(base, turn, stop):
    setup = ModelSetup(chat_template="{% for m in messages %}" + turn + "{% endfor %}")
    assert ChatTemplate(str(base), setup=setup).stop_strings([USER]) == stop


@pytest.mark.parametrize(
    ("template", "error"),
    [
        ("{% for m in messages %}{{ m.text }}{% endfor %}", "leaves out"),
        ("\n{% for m in messages %}{{ m. }}", "line 2"),
    ],
)
def test_a_template_that_fails_or_drops_the_question_is_refused(base, template, error):
    with pytest.raises(InputError, match=error):
        ChatTemplate(str(base), setup=ModelSetup(chat_template=template))
