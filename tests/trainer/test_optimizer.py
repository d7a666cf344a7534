import pytest
import torch

from rl.models.model_info import describe_model
from rl.planning.tuning import optimizer_bytes
from rl_checks import reference
from rl_checks.training import gradient, start_policy
from rl_core import files
from rl_core.config import Config, Lora, Optimizer
from rl_core.errors import InputError
from support.algorithms import weights_of
from support.batches import random_batch
from trainer.optimizers.updater import Updater
from trainer.weights import checkpoint


def test_three_updates_match_plain_clipping_and_adamw(one_rank, tiny, adapter):
    policy, plain = start_policy(tiny(), adapter()), reference.load(tiny(), adapter())
    trained = {name.replace(".default", ""): each for name, each in plain.named_parameters() if each.requires_grad}
    ours = Updater(policy.trained(), Optimizer(weight_decay=0.1, max_grad_norm=0.01, betas=[0.8, 0.9]))
    theirs = torch.optim.AdamW(trained.values(), lr=1e-3, weight_decay=0.1, betas=(0.8, 0.9))
    for seed in range(3):
        gradient(policy, random_batch(seed), 60)
        reference.grpo_gradient(plain, random_batch(seed))
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), 0.01).item()
        theirs.step()
        assert norm > 0.01
        assert ours.update(1e-3) == pytest.approx(norm, rel=1e-3)
    assert reference.relative_error(weights_of(policy), trained) < 1e-4


@pytest.mark.parametrize("fault", ["no gradient", "not finite"])
def test_a_step_without_a_usable_gradient_changes_nothing(one_rank, tiny, adapter, fault):
    policy, batch = start_policy(tiny(), adapter()), random_batch(0)
    optimizer = Updater(policy.trained(), Optimizer(weight_decay=0.1))
    gradient(policy, batch, 60)
    optimizer.update(1e-2)  # so that there is momentum
    before = weights_of(policy)
    if fault == "not finite":
        batch.groups[0].rollouts[0].advantage = float("nan")
        gradient(policy, batch, 60)
    optimizer.update(1e-2)
    assert reference.relative_error(weights_of(policy), before) == 0


OWN = """import torch

class Halving(torch.optim.Optimizer):
    def step(self):
        for group in self.param_groups:
            for weights in group["params"]:
                state = self.state[weights]
                state["count"] = state.get("count", 0) + 1
                state["row_norms"] = weights.grad.norm(dim=1) + state.get("row_norms", 0)
                state.setdefault("nested", [{"sum": torch.zeros(1)}])[0]["sum"].add_(1)
                rate = state["nested"][0]["sum"] * group["lr"]
                weights -= rate * weights.grad / state["row_norms"][:, None] / 2 ** state["count"]

def halving(weights, settings):
    return Halving(weights.values(), {})

def forgetful(weights, settings):
    return torch.optim.SGD(list(weights.values())[1:])
"""


@pytest.mark.parametrize(("name", "args"), [("sgd", {"momentum": 0.5}), ("muon", {}), ("own.py:halving", {})])
def test_an_optimizer_goes_on_from_a_checkpoint_as_if_it_had_not_stopped(one_rank, tiny, adapter, tmp_path, name, args):
    (tmp_path / "own.py").write_text(OWN)
    settings, results = Optimizer(name=name.replace("own", f"{tmp_path}/own"), args=args), []
    for restart in (None, "with its state", "without"):
        policy = start_policy(tiny(), adapter())
        updater = Updater(policy.trained(), settings)
        for seed in range(2):
            gradient(policy, random_batch(seed), 60)
            updater.update(0.1)
            if restart and seed == 0:
                checkpoint.write(tmp_path / "saved", updater, 0.1, {})
                updater = Updater(policy.trained(), settings)
                if restart == "with its state":
                    checkpoint.restore(files.partial(tmp_path / "saved"), updater)
        results.append(weights_of(policy))
    straight, resumed, afresh = results
    assert reference.relative_error(resumed, straight) == 0 < reference.relative_error(afresh, straight)


def test_an_optimizer_that_leaves_out_a_weight_is_refused(one_rank, tiny, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    with pytest.raises(InputError, match="each of the weights in exactly one"):
        Updater(start_policy(tiny()).trained(), Optimizer(name=f"{tmp_path}/own.py:forgetful"))


@pytest.mark.parametrize(("name", "args"), [("adamw", {}), ("sgd", {}), ("sgd", {"momentum": 0.9}), ("muon", {})])
def test_the_plan_has_the_true_size_of_each_optimizers_state(one_rank, tiny, name, args):
    config = Config(model="m", env=[{"id": "e"}], learning_rate=0.1, optimizer={"name": name, "args": args})
    policy, model = start_policy(tiny(), lora=Lora(enabled=False)), describe_model(str(tiny()), 64)
    updater = Updater(policy.trained(), config.optimizer)
    gradient(policy, random_batch(0), 60)
    updater.update(0.1)
    true_size = sum(each.nbytes for by_key in updater.state().values() for each in by_key.values())
    assert optimizer_bytes(config, model.parameters, 1, model.embedding_parameters) == pytest.approx(
        true_size, rel=0.02
    )
