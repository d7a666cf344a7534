"""This is the only module that changes verifiers' classes, or reads a private name of verifiers.

Tercet must see each call of a reward function or a tool, to time it, to retry it after an outage, and to decide who is
to blame when it fails. verifiers offers no hook for that. Wrapping the functions in `rubric.funcs` will not do: a
rubric may hide another, build one as it scores, or call a function that is in no list. verifiers would then score a
failed penalty as 0, and the reply that crashed its grader would rank first. So these methods are replaced:

    Rubric._call_individual_reward_func, Rubric._call_group_reward_func    verifiers 0.3.1
    ToolEnv.call_tool                                                      verifiers 0.3.1
    Task.hooks                                                             verifiers 0.3.1 and 0.4.0

tests/orchestrator/worker/test_patches.py tests each on these versions. Run it before you accept another version.
A worker runs one environment, so a later patch of a method simply takes the place of an earlier one.
verifiers is imported late, since 0.4 has no classic API, and a classic environment has no need of the v1 API.
"""

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

Function = Callable[..., Any]
WrapReward = Callable[[Any, Function, list[Any], bool], Function]  # rubric, function, rollouts' states, is_group


def wrap_rubric_rewards(wrap: WrapReward) -> None:
    """Has every rubric call what `wrap` returns in place of a reward function. verifiers still picks the arguments."""
    import verifiers as vf

    call_individual = inspect.unwrap(vf.Rubric._call_individual_reward_func)
    call_group = inspect.unwrap(vf.Rubric._call_group_reward_func)

    @functools.wraps(call_individual)
    async def call_wrapped_individual(rubric: Any, func: Function, state: Any) -> Any:
        return await call_individual(rubric, wrap(rubric, func, [state], False), state)

    @functools.wraps(call_group)
    async def call_wrapped_group(rubric: Any, func: Function, states: list[Any]) -> Any:
        return await call_group(rubric, wrap(rubric, func, states, True), states)

    vf.Rubric._call_individual_reward_func = call_wrapped_individual
    vf.Rubric._call_group_reward_func = call_wrapped_group


def reward_weights(rubric: Any) -> list[float]:
    """Returns the weights of all functions that a rubric scores with. One that delegates overrides this method."""
    return rubric._get_reward_weights()


def call_tools_through(call: Callable[[Function, dict[str, Any]], Awaitable[Any]]) -> None:
    """Has every ToolEnv call a tool as `await call(tool, arguments)`. The rest of the method is as verifiers has it.

    We cannot wrap the tools in `tool_map` instead. A wrapper that runs a synchronous tool in a thread has to be
    awaited, which would break a subclass that takes the tool from that table and calls it itself.
    """
    import verifiers as vf
    from verifiers.utils.tool_utils import is_valid_tool_content_parts

    async def call_tool(environment: Any, tool_name: str, tool_args: Any, tool_call_id: str, **_: Any) -> Any:
        tool = environment.tool_map[tool_name]
        result = await call(tool, {**tool_args})  # unpacking raises if the model's arguments are not a JSON object
        content = result if is_valid_tool_content_parts(result) else str(result)
        return vf.ToolMessage(role="tool", content=content, tool_call_id=tool_call_id)

    vf.ToolEnv.call_tool = call_tool


def wrap_task_rewards(wrap: Callable[[Function, float], Function]) -> None:
    """Has every v1 task list `wrap(function, weight)` in place of each reward function and metric.

    We cannot wrap the taskset's tasks instead: an episode may build the task that is scored, as those of verifiers'
    own `user_sim` and `harbor` do.
    """
    from verifiers.v1.task import Task

    original = inspect.unwrap(Task.hooks)

    @functools.wraps(original)
    def hooks(task: Any, kind: str) -> list[Function]:
        functions = original(task, kind)
        if kind == "reward":
            # `@vf.reward(weight=...)` keeps the weight only under this private name.
            return [wrap(function, getattr(function, "_vf_weight", 1.0)) for function in functions]
        if kind == "metric":
            return [wrap(function, 0.0) for function in functions]
        return functions

    Task.hooks = hooks
