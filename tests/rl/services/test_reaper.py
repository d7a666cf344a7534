import subprocess
import sys

import psutil

from rl.services import reaper

SERVICE = """
import subprocess
subprocess.run("sleep 600 > /dev/null & echo $!", shell=True, env={}, process_group=0)
"""


def test_the_child_of_a_dead_worker_is_found_without_its_parent_group_or_variables():
    with subprocess.Popen([sys.executable, "-c", SERVICE], stdout=subprocess.PIPE, start_new_session=True) as service:
        orphan = psutil.Process(int(service.stdout.readline()))
    try:
        assert reaper.members([service.pid], "/no/such/launch/") == [orphan]
    finally:
        orphan.kill()
