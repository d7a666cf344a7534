"""The time-out for a silent replica, on a fake clock."""

from orchestrator.generation.failover_timer import FailoverTimer


class PolledTimer:
    """A timer with its clock, which moves only when the test polls or waits."""

    def __init__(self):
        self.now = 1000.0
        self.timer = FailoverTimer(clock=lambda: self.now)

    def poll(self, after, tokens, expects_tokens=True, takes=0):
        """Waits `after` seconds, polls, and returns whether the timer has expired."""
        self.now += after
        self.timer.start_poll()
        self.now += takes
        self.timer.finish_poll(tokens, expects_tokens)
        return self.timer.expired


def test_a_replica_that_does_not_answer_is_given_30_seconds():
    replica = PolledTimer()
    assert not replica.poll(after=30, tokens=None, expects_tokens=False)
    assert replica.poll(after=1, tokens=None, expects_tokens=False)


def test_one_answer_gives_it_30_seconds_more():
    replica = PolledTimer()
    assert not replica.poll(after=29, tokens=0)
    assert not replica.poll(after=30, tokens=None)
    assert replica.poll(after=1, tokens=None)


def test_a_replica_that_answers_but_samples_nothing_is_given_120_seconds():
    replica = PolledTimer()
    assert not replica.poll(after=2, tokens=7)
    assert not replica.poll(after=120, tokens=7)
    assert replica.poll(after=1, tokens=7)


def test_a_slow_replica_is_waited_for_as_long_as_its_count_of_tokens_changes():
    replica = PolledTimer()
    for tokens in (1, 2, 3, 0):  # a restart sets the count back
        assert not replica.poll(after=100, tokens=tokens)


def test_time_in_which_no_tokens_are_expected_does_not_count():
    replica = PolledTimer()
    assert not replica.poll(after=500, tokens=0, expects_tokens=False)
    assert not replica.poll(after=120, tokens=0)
    assert replica.poll(after=1, tokens=0)


def test_a_reset_forgets_the_silence_so_far():
    replica = PolledTimer()
    assert replica.poll(after=500, tokens=None)
    replica.timer.reset()
    assert not replica.timer.expired
    assert not replica.poll(after=30, tokens=None)


def test_a_poll_is_dated_when_it_is_sent():
    replica = PolledTimer()
    polls = [replica.poll(after=2, tokens=None, takes=10) for _ in range(4)]  # sent at 2, 14, 26 and 38 seconds
    assert polls == [False, False, False, True]
