"""Runs this machine's inference replicas, and restarts them by itself. They outlive the trainer's attempts."""

from msgspec.structs import replace

from rl.cluster.desired_state import DesiredState
from rl.cluster.follower import ThisMachine
from rl.cluster.network import Address, export_server_key
from rl.services.commands import replica_names, services, title
from rl.services.service import LocalService
from rl.supervision.decision import Action, RestartHistory, ServiceFailure, Situation, decide
from rl.supervision.server_checks import is_stuck
from rl_core.errors import RunError
from rl_core.events import Reporter
from rl_core.run import history


class InferenceReconciler:
    """Keeps the replicas serving, by the same rules as the supervisor of a single machine."""

    def __init__(self, machine: ThisMachine, address: Address) -> None:
        export_server_key()
        names = replica_names(machine.placement.replicas)
        self._machine = machine
        self._urls = dict(zip(names, address.endpoints("https", len(names)), strict=True))
        self._launch = replace(machine.launch, servers=self._urls)
        self._reporter = Reporter(self._launch.folder.events_of(self._launch.machine), self._launch.machine)
        self._restarts = RestartHistory()
        self._checked_suspects: dict[str, int] = {}

        commands = services(machine.config, self._launch, machine.placement, machine.model)
        self._replicas = {name: LocalService(name, command, machine.processes) for name, command in commands.items()}
        for replica in self._replicas.values():
            replica.start(self._launch)
        machine.status.servers = list(self._urls.values())
        machine.console.say(f"serving at {', '.join(machine.status.servers)}")

    def reconcile(self, desired: DesiredState | None, is_leaving: bool) -> None:
        if is_leaving:
            return
        suspects = desired.suspects if desired else self._checked_suspects
        for name, replica in list(self._replicas.items()):
            url = self._urls[name]
            is_newly_suspected = url in suspects and suspects[url] != self._checked_suspects.get(url)
            exit_status = replica.poll()
            if exit_status is not None:
                self._recover(name, replica.describe_exit(exit_status))
            elif is_newly_suspected and is_stuck(url):
                self._recover(name, "is stuck.")
        self._checked_suspects = suspects

    def may_leave(self) -> bool:
        return True  # the orchestrator asks another replica again

    def _recover(self, name: str, what_happened: str) -> None:
        text = f"the {title(name)} at {self._urls[name]} {what_happened}"
        step = history.last_step(self._launch.folder)
        situation = Situation(step, step, self._machine.config.max_restarts, can_spare_replica=len(self._replicas) > 1)
        decision = decide(ServiceFailure(name, text), situation, self._restarts)
        self._restarts = decision.history

        self._replicas[name].stop()
        match decision.action:
            case Action.RESTART_REPLICA:
                self._replicas[name].start(self._launch)
                self._warn(f"{text}\nIt is restarted.")
            case Action.DROP_REPLICA:
                del self._replicas[name]
                self._machine.status.servers = [self._urls[other] for other in self._replicas]
                self._warn(f"{text}\nThe run goes on without it.")
            case _:
                raise RunError(text)

    def _warn(self, text: str) -> None:
        self._machine.console.warn(text)
        self._reporter.write("warning", text)
