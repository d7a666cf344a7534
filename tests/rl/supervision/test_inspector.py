import sys
import time

import pytest

from rl.services.commands import ServiceCommand
from rl.services.processes import Processes
from rl.supervision.clock import Clock
from rl.supervision.inspector import Inspector
from rl.supervision.remote import NoOtherMachines
from rl.supervision.watchdog import Watchdog
from rl_core.run.folder import RunFolder

WORK = {
    "downloading": "open('file', 'ab').write(bytes(2000)); time.sleep(0.01)",
    "retrying": "print('retrying ' * 200); time.sleep(0.01)",
    "an environment's own log": "__import__('os').system('head -c 20000 /dev/zero >> file'); time.sleep(0.1)",
    "spinning": "pass",
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts a process's writes")
@pytest.mark.parametrize("work", WORK)
def test_a_download_is_progress_but_logging_or_spinning_is_not(work, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := RunFolder(tmp_path)).logs.mkdir()
    with Processes(folder.reaper_lock) as processes:
        command = [sys.executable, "-c", f"import time\nwhile True: {WORK[work]}"]
        if "environment" in work:
            command[-1] = f"import os; os.fork() and os.wait()\n{command[-1]}"
        processes.start("orchestrator", ServiceCommand(command, {}, folder.log("trainer"), []))
        inspector = Inspector(processes, NoOtherMachines(), folder)
        watchdog, alarms = Watchdog(2, lambda: inspector.progress({}, with_environments=False), Clock()), []
        for _ in range(50 if work == "downloading" else 600):
            time.sleep(0.1)
            alarms += filter(None, [watchdog.alarm()])
            if "deadline" in alarms:
                break
    assert ("deadline" in alarms) == (work != "downloading")
