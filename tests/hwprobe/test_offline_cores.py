"""The mount that hides offline cores. `.ci/aarch64` checks its effect on ONNX Runtime."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PRESENT_PATH, ONLINE_PATH = (f"/sys/devices/system/cpu/{name}" for name in ("present", "online"))
HIDE_CORES_SCRIPT = f"""
import ctypes, os, sys
from opl.hwprobe import offline_cores
offline_cores.has_visible_offline_cores = lambda: True
user_id, is_denied = int(sys.argv[1]), sys.argv[2] == "True"
if is_denied:
    offline_cores._MS_BIND = 0  # so that the last step fails
os.setgid(user_id)
os.setuid(user_id)
ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, which setuid clears and exec would set
namespace = os.readlink("/proc/self/ns/mnt")
offline_cores.hide_offline_cores()
is_hidden = os.path.samefile("{PRESENT_PATH}", "{ONLINE_PATH}")
print(os.getuid(), is_hidden, os.readlink("/proc/self/ns/mnt") != namespace)
"""


@pytest.mark.parametrize(("user_id", "is_denied"), [(0, False), (1234, False), (1234, True)])
def test_mount_affects_only_the_process_and_a_failure_changes_nothing(user_id, is_denied):
    unshare = ("setpriv", "--reuid=1234", "unshare", "--map-root-user", "--mount", "true")
    if os.geteuid() or subprocess.run(unshare, capture_output=True).returncode:
        pytest.skip("needs root and user namespaces")
    command = (sys.executable, "-c", HIDE_CORES_SCRIPT, str(user_id), str(is_denied))
    expected_output = f"{user_id} {not is_denied} {not is_denied}\n"
    assert subprocess.check_output(command, text=True) == expected_output
    assert not Path(PRESENT_PATH).samefile(ONLINE_PATH)
