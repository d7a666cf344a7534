from rl.supervision.restarts import Restarts, ServiceFailure


def allowed(failures, limit=2):
    restarts = Restarts(limit)
    return [restarts.refusal(*each) is None for each in failures]


def test_restarts_are_bounded_until_the_run_gets_further():
    trainer, server = ServiceFailure("trainer", ""), ServiceFailure("inference", "")
    assert allowed([(trainer, step, 5) for step in (6, 7, 8)]) == [True, True, False]
    assert allowed([(trainer, 12, saved) for saved in (5, 5, 10, 10, 10)]) == [True] * 4 + [False]
    assert allowed([(server, step, 0) for step in (1, 2, 3, 3, 3)]) == [True] * 4 + [False]
    assert allowed([(server, 1, 0)], limit=0) == [False]


def test_an_explained_failure_or_a_crash_that_returns_is_final():
    crash = ServiceFailure("trainer", "", cause="KeyError")
    assert allowed([(ServiceFailure("trainer", "", final=True), 1, 0)]) == [False]
    assert allowed([(crash, 3, 0), (crash, 4, 0), (crash, 4, 0)], limit=9) == [True, True, False]
