"""Test ordering for xdist, and the check that no daemon blocks its event loop."""

import os
from pathlib import Path

import pytest

# As in opl's own processes. BLAS's threads spin, which is very slow on a loaded machine.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import opl.trainers  # noqa: F401 - switches telemetry off before any test loads ONNX Runtime
from opl.daemon.runtime.allocator import suspend_gc_for_imports

SLOW_TEST_DIRECTORIES = ("system", "released", "strategies", "sim", "engines", "trainers")
BLOCKING_DETECTOR_DIRECTORY = Path(__file__).with_name("blocking_detector")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector away from what collection imports, which lives to the end."""
    with suspend_gc_for_imports():
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Run the slow tests first, and a file's tests on one worker if they share anything.

    System tests share only their module's daemons. The others share compiled models too.
    """
    for item in items:
        definitions = item._fixtureinfo.name2fixturedefs.values()
        has_module_fixture = any(overrides[-1].scope == "module" for overrides in definitions)
        if has_module_fixture or item.path.parent.name != "system":
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}-{item.path.stem}"))
    ranks = {name: rank for rank, name in enumerate(SLOW_TEST_DIRECTORIES)}
    items.sort(key=lambda item: ranks.get(item.path.parent.name, len(ranks)))


@pytest.fixture(scope="session", autouse=True)
def blocking_report_path(tmp_path_factory):
    """The file to which every daemon that a test starts reports the blocking of its loop."""
    path = tmp_path_factory.mktemp("blocking") / "report.txt"
    path.touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPL_TEST_BLOCKING_REPORT", str(path))
        patch.setenv("PYTHONPATH", str(BLOCKING_DETECTOR_DIRECTORY), prepend=os.pathsep)
        yield path
    assert not path.read_text()


@pytest.fixture(autouse=True)
def fail_on_blocked_event_loop(blocking_report_path):
    yield
    if report := blocking_report_path.read_text():
        blocking_report_path.write_text("")
        pytest.fail(report[:20_000], pytrace=False)
