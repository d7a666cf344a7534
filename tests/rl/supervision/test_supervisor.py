"""The real supervisor, monitor and watchdog on a real run folder, with fake services and a fake clock."""

import json
import signal
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import Mock

import pytest

from rl.services.fallback import Fallback
from rl.supervision.clock import Clock
from rl.supervision.monitor import Monitor
from rl.supervision.remote import NoOtherMachines
from rl.supervision.supervisor import Supervisor
from rl.supervision.watchdog import Progress
from rl_core import files
from rl_core.config import Config
from rl_core.errors import InputError, Interrupted, RunError
from rl_core.events import Reporter
from rl_core.launch import Launch
from rl_core.network.heartbeat import IoBytes
from rl_core.run import checkpoints, history
from rl_core.run.folder import claim
from rl_core.sizes import Sizes

KILLED = -signal.SIGKILL
STALL_TIMEOUT = 300


class FakeService:
    def __init__(self, world):
        self.is_started, self.status, self.starts, self._world = False, None, [], world
        self.on_finish = lambda: None

    def start(self, launch):
        self.is_started, self.status = True, None
        self.starts.append((self._world.now, launch))

    def poll(self):
        return self.status

    def describe_exit(self, status):
        return f"exited with {status}."

    def ask_to_finish(self):
        self.on_finish()

    def stop(self):
        self.is_started = False


class World:
    """Plays a script of what happens at which second. It is also the monitor's inspector."""

    def __init__(self, folder, config, replicas):
        self.folder, self.config, self.now, self._script = folder, config, 0.0, []
        self.services = {name: FakeService(self) for name in ["trainer", *replicas, "orchestrator"]}
        self.services["orchestrator"].on_finish = lambda: (self.save(), self.exit("orchestrator", 0))
        self.servers = {name: f"{name}.sock" for name in replicas}
        self.other_machines, self.fallbacks = NoOtherMachines(), []
        self.stuck, self.is_sampling, self.told_to_stop, self.disk_full, self.healthy = set(), False, False, False, True
        self.console = Mock(waits=list)

    def at(self, second, action, *arguments):
        self._script.append((second, action, arguments))

    def run(self, **options):
        where = str(self.folder.path), "model", "sockets", self.servers
        launch, clock = Launch(*where, "cpu", "cpu", "float32", Sizes()), Clock(lambda: self.now, self._sleep)
        monitor = Monitor(self.config, launch, self.services, self.other_machines, self, self.console, clock)
        parts = self.services, self.fallbacks, monitor, self.console, clock, lambda: self.told_to_stop
        Supervisor(self.config, launch, *parts).run(**options)

    def _sleep(self, seconds):
        self.now += seconds
        assert self.now < 10 * STALL_TIMEOUT, "the supervisor never returns"
        due = [entry for entry in self._script if entry[0] <= self.now]
        self._script = [entry for entry in self._script if entry[0] > self.now]
        for _, action, arguments in due:
            action(*arguments)

    def start_times(self, name):
        return [round(second) for second, _ in self.services[name].starts]

    def warnings(self):
        calls = [*self.console.warn.call_args_list, *self.console.note_restart.call_args_list]
        return "\n".join(call.args[0] for call in calls)

    # What the services do.

    def train(self, steps=1):
        for _ in range(steps):
            row = json.dumps({"step": history.last_step(self.folder) + 1})
            with self.folder.metrics.open("a") as file:
                file.write(row + "\n")

    def save(self):
        step = history.last_step(self.folder)
        if step and not self.folder.checkpoint(step).exists():
            files.partial(self.folder.checkpoint(step)).mkdir()
            checkpoints.commit(self.folder.checkpoint(step), step, checkpoints.BaseIdentity("m", "0"), self.config)

    def exit(self, name, status):
        self.services[name].status = status

    def report(self, name, kind, text, address=""):
        Reporter(self.folder.events, name).write(kind, text, address=address)

    def complete(self):
        self.folder.final.mkdir()
        self.exit("trainer", 0)
        self.exit("orchestrator", 0)

    # What the inspector finds.

    def progress(self, servers, with_environments):
        return Progress(int(self.now) if self.is_sampling else 0, IoBytes())

    def describe_servers(self, names):
        return []

    def frozen_processes(self):
        return []

    def is_stuck(self, address):
        return address in self.stuck

    def is_healthy(self, address):
        return self.healthy

    def is_disk_full(self):
        return self.disk_full

    def dump_stacks(self, aborted):
        return Path("stacks.log")


@pytest.fixture
def make_world(tmp_path):
    with ExitStack() as stack:

        def make(replicas=("inference",), **settings):
            config = Config(
                model="m", env=[{"id": "e"}], output_dir=str(tmp_path), stall_timeout=STALL_TIMEOUT, **settings
            )
            return World(stack.enter_context(claim(config)), config, replicas)

        yield make


@pytest.fixture
def world(make_world):
    return make_world()


def test_a_healthy_run_starts_each_service_once_and_warns_of_nothing(world):
    for second in range(30, 1000, 30):
        world.at(second, world.train)
    world.at(1000, world.complete)
    world.run()
    assert [world.start_times(name) for name in world.services] == [[0], [0], [0]]
    assert world.warnings() == ""


def test_on_a_shared_gpu_the_trainer_starts_once_inference_is_up(world):
    world.healthy = False
    world.at(40, setattr, world, "healthy", True)
    world.at(50, world.complete)
    world.run(inference_first=True)
    assert world.start_times("trainer") == [40]


@pytest.mark.parametrize("status", [KILLED, 0, 1])
def test_a_replica_that_exits_is_restarted_alone_and_no_step_is_lost(world, status):
    world.at(5, world.train, 3)
    world.at(10, world.exit, "inference", status)
    world.at(20, world.complete)
    world.run()
    assert (world.start_times("inference"), world.start_times("trainer")) == ([0, 10], [0])
    assert history.last_step(world.folder) == 3


@pytest.mark.parametrize("name", ["trainer", "orchestrator"])
def test_the_trainer_and_the_orchestrator_go_back_to_their_checkpoint_together(world, name):
    world.at(4, world.train, 2)
    world.at(5, world.save)
    world.at(6, world.train, 3)
    world.at(10, world.exit, name, KILLED)
    world.at(20, world.complete)
    world.run()
    assert [world.start_times(service) for service in world.services] == [[0, 10], [0], [0, 10]]
    (_, first), (_, second) = world.services["trainer"].starts
    assert (second.step, second.restarted, history.last_step(world.folder)) == (2, True, 2)
    assert second.attempt != first.attempt


def test_a_crash_that_returns_at_the_same_step_ends_the_run(world):
    for second in (10, 20):
        world.at(second, world.train, 2)
        world.at(second + 1, world.report, "trainer", "crash", "KeyError: 'x'")
    with pytest.raises(RunError, match=r"KeyError: 'x'\nThe same happened at the same step"):
        world.run()
    assert world.start_times("trainer") == [0, 11]


def test_bad_input_is_passed_on_without_a_restart(world):
    world.at(1, world.train)
    world.at(2, world.report, "orchestrator", "bad_input", "row 7 has no answer")
    with pytest.raises(InputError, match=r"^row 7 has no answer$"):
        world.run()
    assert world.start_times("orchestrator") == [0]


def test_a_full_disk_is_named_whatever_has_died_of_it(world):
    world.disk_full = True
    world.at(2, world.exit, "inference", KILLED)
    with pytest.raises(RunError, match="is full"):
        world.run()


def test_a_server_that_keeps_dying_ends_the_run_after_a_save(world):
    world.at(1, world.train, 4)
    for second in (10, 20, 30, 40):
        world.at(second, world.exit, "inference", KILLED)
    with pytest.raises(RunError, match="no further in 3 restarts"):
        world.run()
    assert world.start_times("inference") == [0, 10, 20, 30]
    assert history.last_saved_step(world.folder) == 4


def test_one_of_two_replicas_that_keeps_dying_is_done_without(make_world):
    world = make_world(["inference", "inference-1"], max_restarts=1)
    world.at(1, world.train)
    for second in (10, 20):
        world.at(second, world.exit, "inference-1", KILLED)
    world.at(30, world.complete)
    world.run()
    assert not world.services["inference-1"].is_started
    assert "The run goes on without it" in world.warnings()


def test_an_engine_that_cannot_start_is_replaced(world):
    slower, sizes = FakeService(world), Sizes(micro_batch_tokens=123)
    world.fallbacks = [(Fallback("the embedded engine", "which is slower", None, sizes), slower)]
    world.at(5, world.exit, "inference", 1)
    world.at(10, world.complete)
    world.run()
    [(second, launch)] = slower.starts
    assert (round(second), launch.sizes, world.start_times("trainer")) == (5, sizes, [0])


def test_a_slow_run_that_still_samples_is_left_alone(world):
    world.is_sampling = True
    world.at(5 * STALL_TIMEOUT, world.complete)
    world.run()
    assert world.warnings() == ""


def test_a_stall_is_noticed_after_a_minute_and_at_the_deadline_saves_and_restarts(world):
    world.at(1, world.train, 3)
    world.at(80, lambda: notices.append(world.warnings()))
    world.at(1.5 * STALL_TIMEOUT, world.complete)
    notices = []
    world.run()
    assert notices[0].startswith("nothing has progressed for 6")
    _, (second, launch) = world.services["trainer"].starts
    assert STALL_TIMEOUT < second < STALL_TIMEOUT + 12
    assert launch.step == 3


def test_a_stall_with_a_stuck_server_restarts_only_that(world):
    world.stuck = {"inference.sock"}
    world.at(1.5 * STALL_TIMEOUT, world.complete)
    world.run()
    assert (len(world.start_times("inference")), len(world.start_times("trainer"))) == (2, 1)


def test_a_suspended_launcher_takes_its_own_sleep_for_no_stall(world):
    world.at(5, setattr, world, "now", 5 * STALL_TIMEOUT)
    world.at(5 * STALL_TIMEOUT + 20, world.complete)
    world.run()
    assert world.warnings() == ""


@pytest.mark.parametrize("is_stuck", [True, False])
def test_a_suspected_replica_is_restarted_only_if_it_is_stuck(make_world, is_stuck):
    world = make_world(["inference", "inference-1"])
    world.stuck = {"inference-1.sock"} if is_stuck else set()
    world.at(10, world.report, "orchestrator", "suspect", "", "inference-1.sock")
    world.at(20, world.complete)
    world.run()
    assert world.start_times("inference-1") == ([0, 10] if is_stuck else [0])


def test_a_suspected_replica_on_another_machine_is_left_to_that_machine(make_world):
    world = make_world([])
    world.other_machines = Mock(servers=lambda: ["https://far"], failure=lambda: None)
    world.at(10, world.report, "orchestrator", "suspect", "", "https://far")
    world.at(20, world.complete)
    world.run()
    world.other_machines.suspect.assert_called_once_with("https://far")


def test_ctrl_c_saves_the_step_that_was_reached(world):
    world.at(1, world.train, 7)
    world.at(5, setattr, world, "told_to_stop", True)
    with pytest.raises(Interrupted):
        world.run()
    assert history.last_saved_step(world.folder) == 7


@pytest.mark.parametrize(("trainer_status", "patience"), [(None, STALL_TIMEOUT), (KILLED, 10)])
def test_a_save_that_never_comes_is_waited_for_only_so_long(world, trainer_status, patience):
    world.services["orchestrator"].on_finish = lambda: world.exit("trainer", trainer_status)
    world.at(5, setattr, world, "told_to_stop", True)
    with pytest.raises(Interrupted):
        world.run()
    assert world.now == pytest.approx(5 + patience, rel=0.1)


def test_messages_about_steps_are_shown_in_order_with_the_steps_lines(world):
    def train_and_report():
        world.train(3)
        for step in (0, 2):
            Reporter(world.folder.events, "orchestrator").stage(f"about {step}", step)

    world.at(10, train_and_report)
    world.at(20, world.complete)
    world.run()
    calls = [call for call in world.console.method_calls if call[0] in ("show_step", "show_event")]
    shown = [arguments[0]["step"] if name == "show_step" else arguments[0].text for name, arguments, _ in calls]
    assert shown == ["about 0", 1, 2, "about 2", 3]
