"""This module loads each environment's algorithm, and runs its part between a scored group and the trainer's batch."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

from rl_core.algorithm.advantage import Estimator
from rl_core.algorithm.annotation import Annotator
from rl_core.algorithm.declaration import Hook, LossDeclaration, bind_algorithm, declared_by
from rl_core.algorithm.models import Models
from rl_core.algorithm.state import State
from rl_core.config import Config
from rl_core.config.algorithms import AlgorithmChoice
from rl_core.errors import ExplainedError, InputError, RunError
from rl_core.events import Reporter
from rl_core.launch import Launch
from rl_core.messages import Group, LoadedLoss
from rl_core.plugins import GROUP_ADVANTAGES, PluginSource, bind, explain


@dataclass
class Algorithm:
    """Holds what the orchestrator needs of one algorithm."""

    number: int  # among the config's algorithms
    choice: AlgorithmChoice
    declared: LossDeclaration
    annotator: Annotator | None
    estimator: Estimator

    @property
    def learns_only_from_reward(self) -> bool:
        return self.declared.needs_reward and self.choice.advantage.name != "none"

    @property
    def always_teaches(self) -> bool:
        return not self.learns_only_from_reward and not self.declared.zero_on_flat

    async def annotate(self, group: Group, models: Models) -> None:
        """Makes a finished group this algorithm's, and gives its turns the values that the loss will read."""
        group.algorithm = self.number
        group.always_teaches = self.always_teaches
        if not self.annotator:
            return
        try:
            await self.annotator.annotate(group, models)
        except ExplainedError:
            raise
        except Exception as error:
            where = f'on example {group.example_id} of "{group.env}"'
            raise RunError(f'the annotate of "{self.choice.loss.name}" failed {where}.\n{explain(error)}') from None


class Algorithms:
    """Holds the run's algorithms. Most runs have one."""

    def __init__(self, config: Config, losses: Sequence[LoadedLoss], launch: Launch, reporter: Reporter) -> None:
        """`losses` come from the trainer, which has loaded them already."""
        pairs = enumerate(zip(config.algorithms, losses, strict=True))
        self.all = [_load(number, choice, loss, launch, reporter) for number, (choice, loss) in pairs]
        self._reporter = reporter
        self._checked: set[int] = set()  # the numbers of the algorithms whose first batch has been looked at
        self._by_env = {env: algorithm for algorithm in self.all for env in algorithm.choice.envs}
        for algorithm in self.all:
            _check_settings(algorithm, config)
        self.need_teacher = any(algorithm.declared.needs_teacher for algorithm in self.all)
        if config.uses_teacher and not self.need_teacher:
            reporter.warn('[teacher] has no effect, since no loss declares a need of one, such as needs="teacher".')

    @property
    def envs_without_reward(self) -> list[str]:
        """Lists the environments that teach even if their reward never varies."""
        return [env for env, algorithm in self._by_env.items() if not algorithm.learns_only_from_reward]

    def of(self, env: str) -> Algorithm:
        return self._by_env[env]

    def assign_advantages(self, groups: list[Group]) -> None:
        """Each algorithm's advantage function gets the groups of its own environments."""
        for algorithm in self.all:
            own_groups = [group for group in groups if group.algorithm == algorithm.number]
            if own_groups:
                algorithm.estimator.assign(own_groups)
                self._check_has_environment_tokens(algorithm, own_groups)

    def _check_has_environment_tokens(self, algorithm: Algorithm, groups: list[Group]) -> None:
        """Looks at the first batch of an algorithm that trains on them."""
        if not algorithm.declared.on_environment or algorithm.number in self._checked:
            return
        self._checked.add(algorithm.number)
        if not any(turn.environment_spans for group in groups for each in group.rollouts for turn in each.turns):
            self._reporter.warn(
                f'"{algorithm.choice.loss.name}" trains on what the environment writes between the model\'s turns, '
                "but its first batch has no such tokens. Does the environment take several turns?"
            )

    def states(self) -> dict[str, State]:
        """Returns the advantages' states, by the algorithm's label."""
        return {algorithm.choice.label: copy.deepcopy(algorithm.estimator.state) for algorithm in self.all}

    def restore(self, states: dict[str, State]) -> None:
        for algorithm in self.all:
            algorithm.estimator.state = states.get(algorithm.choice.label, {})


def _load(number: int, choice: AlgorithmChoice, loss: LoadedLoss, launch: Launch, reporter: Reporter) -> Algorithm:
    declared = LossDeclaration(advantage=loss.advantage)
    hooks: dict[str, Hook] = {}
    if loss.source:
        function = PluginSource.find("loss", choice.loss.name).load(loss.source)
        declared = declared_by(function)
        hooks = bind_algorithm(function, choice.loss.args)

    if "advantage" in hooks:
        if choice.advantage.name or choice.advantage.args:
            raise InputError(
                f'"{choice.loss.name}" has its own advantage, {declared.advantage_name}, whose args go in loss.args. '
                f"Remove [{choice.key_prefix}advantage], which would take its place."
            )
        estimator = Estimator(declared.advantage_name, hooks["advantage"])
    else:
        estimator = _load_advantage(choice.advantage.name or declared.advantage_name, choice, launch, reporter)
    annotator = Annotator(hooks["annotate"]) if "annotate" in hooks else None
    return Algorithm(number, choice, declared, annotator, estimator)


def _load_advantage(name: str, choice: AlgorithmChoice, launch: Launch, reporter: Reporter) -> Estimator:
    """The run keeps the function's source."""
    source = PluginSource.find("advantage", name)
    source_name = choice.source_name("advantage")
    text = launch.saved_source(source_name) or source.read()
    function = bind("advantage", source.load(text), choice.advantage.args, inputs=("groups",))
    is_new_text = launch.folder.save_source(source_name, launch.step + 1, text)
    if is_new_text and launch.step:
        reporter.stage(f"advantage {name} has new source code from step {launch.step + 1} on")
    return Estimator(name, function)


def _check_settings(algorithm: Algorithm, config: Config) -> None:
    name = algorithm.choice.loss.name
    if algorithm.declared.needs_teacher and not config.teacher:
        raise InputError(f'the loss "{name}" needs a teacher. Add: [teacher] model = "NAME"')
    compares_rollouts = algorithm.estimator.name in GROUP_ADVANTAGES and not callable(algorithm.declared.advantage)
    if config.rollouts_per_example == 1 and compares_rollouts:
        raise InputError(
            f'the advantage "{algorithm.estimator.name}" compares the rollouts of a group, so rollouts_per_example '
            f'must be 2 or more. If "{name}" needs no advantage, declare @loss(advantage="none").'
        )
