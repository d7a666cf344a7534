import random

import pytest

from rl.supervision.decision import Action, RestartHistory, ServiceFailure, Situation, decide

TRAINER, SERVER = ServiceFailure("trainer", ""), ServiceFailure("inference", "")
RESTARTS = (Action.RESTART_REPLICA, Action.ROLL_BACK)


def actions(failures, limit=2, **possible):
    """Each failure comes with the run's step and its last saved step."""
    history, taken = RestartHistory(), []
    for failure, step, saved in failures:
        action, history, _ = decide(
            failure, Situation(step, saved, limit, **{"can_roll_back": True} | possible), history
        )
        taken.append(action)
    return taken


def allowed(failures, limit=2):
    return [action in RESTARTS for action in actions(failures, limit)]


def test_restarts_are_bounded_until_the_run_gets_further():
    assert allowed([(TRAINER, step, 5) for step in (6, 7, 8)]) == [True, True, False]
    assert allowed([(TRAINER, 12, saved) for saved in (5, 5, 10, 10, 10)]) == [True] * 4 + [False]
    assert allowed([(SERVER, step, 0) for step in (1, 2, 3, 3, 3)]) == [True] * 4 + [False]
    assert allowed([(SERVER, 1, 0)], limit=0) == [False]


def test_an_explained_failure_or_a_crash_that_returns_is_final():
    crash = ServiceFailure("trainer", "", cause="KeyError")
    assert allowed([(ServiceFailure("trainer", "", final=True), 1, 0)]) == [False]
    assert allowed([(crash, 3, 0), (crash, 4, 0), (crash, 4, 0)], limit=9) == [True, True, False]


def test_the_trainer_and_the_orchestrator_share_their_restarts_and_each_replica_has_its_own():
    orchestrator, other_server = ServiceFailure("orchestrator", ""), ServiceFailure("inference-1", "")
    failures = [(failure, 3, 0) for failure in (TRAINER, SERVER, other_server, orchestrator)]
    assert allowed(failures, limit=1) == [True, True, True, False]


@pytest.mark.parametrize(
    ("failure", "possible", "expected"),
    [
        (SERVER, {}, Action.END_RUN),
        (SERVER, {"can_spare_replica": True}, Action.DROP_REPLICA),
        (SERVER, {"can_spare_replica": True, "can_fall_back": True}, Action.FALL_BACK),
        (TRAINER, {"can_spare_replica": True, "can_fall_back": True}, Action.END_RUN),
    ],
)
def test_only_a_replica_is_replaced_or_done_without(failure, possible, expected):
    assert actions([(failure, 1, 0)], limit=0, **possible) == [expected]


def test_an_eval_restarts_its_server_but_not_its_orchestrator():
    failures = [(SERVER, 0, 0), (ServiceFailure("orchestrator", ""), 0, 0)]
    assert actions(failures, can_roll_back=False) == [Action.RESTART_REPLICA, Action.END_RUN]


def test_no_order_of_failures_keeps_a_run_restarting_that_gets_no_further():
    rng = random.Random(0)
    for _ in range(200):
        limit = rng.randint(0, 4)
        names = rng.choices(["trainer", "orchestrator", "inference"], k=40)
        failures = [(ServiceFailure(name, "", cause=rng.choice(["", "a", "b"])), 7, 5) for name in names]
        taken = actions(failures, limit)
        assert taken.count(Action.ROLL_BACK) <= limit
        assert taken.count(Action.RESTART_REPLICA) <= limit
