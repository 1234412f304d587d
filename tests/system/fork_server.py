"""A process that imports the daemon once, and then forks a program for each request.

Importing is most of what a short-lived program costs. Requests and replies are lines of JSON.
"""

import gc
import json
import os
import runpy
import sys
from importlib import import_module

from opl.lab.daemons import set_parent_death_signal
from tests.blocking_detector import sitecustomize as blocking_detector

DAEMON_MODULES = ("opl.daemon.main", "tests.system.toy_role")

_PRELOADED_MODULES = ("opl.daemon.api.server", "opl.daemon.adaptation.role", "blockbuster")
_STREAM_FLAGS = os.O_RDONLY, os.O_WRONLY | os.O_APPEND, os.O_WRONLY | os.O_APPEND


def run_in_child(module, arguments, stream_paths, working_directory, environment):
    """Run `module` as `__main__`, with its standard streams redirected to `stream_paths`."""
    set_parent_death_signal()
    for target, (path, flags) in enumerate(zip(stream_paths, _STREAM_FLAGS, strict=True)):
        descriptor = os.open(path, flags)
        os.dup2(descriptor, target)
        os.close(descriptor)
    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(environment)
    if module in DAEMON_MODULES and "OPL_TEST_BLOCKING_REPORT" in environment:
        blocking_detector.activate_detector()
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__")
    sys.exit()


def poll_exit_status(pid):
    exited_pid, wait_status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(wait_status) if exited_pid else None


def serve_requests():
    for module in _PRELOADED_MODULES:
        import_module(module)
    gc.freeze()
    for line in sys.stdin:
        match json.loads(line):
            case ["start", *arguments]:
                reply = os.fork() or run_in_child(*arguments)
            case ["poll", pid]:
                reply = poll_exit_status(pid)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    serve_requests()
