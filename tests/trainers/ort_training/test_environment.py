"""An environment that an earlier release installed is updated when it is first used."""

import errno
import json
import subprocess
import venv
from pathlib import Path

import pytest
import tomlkit

from opl.protocol.errors import InvalidInputError, StorageError
from opl.trainers.ort_training.environment import get_interpreter_path

REPOSITORY_DIRECTORY = Path(__file__).parents[3].resolve()
RELEASED_PACKAGES = ("protocol", "hwprobe", "trainers", "daemon")
# Records its arguments, and fails while the environment has a file named `offline`.
FAKE_PIP_SOURCE = """
import json, pathlib, sys
with pathlib.Path(sys.prefix, "pip.log").open("a") as log:
    print(json.dumps(sys.argv[1:]), file=log)
if pathlib.Path(sys.prefix, "offline").exists():
    sys.exit("ERROR: No matching distribution found")
"""


def get_site_packages(environment_directory):
    (site_packages,) = environment_directory.glob("lib/python*/site-packages")
    return site_packages


def create_released_environment(directory, source_directory):
    """Create an environment as release 0.1.0 does: four package links and an empty marker."""
    venv.create(directory, symlinks=True)
    site_packages = get_site_packages(directory)
    (site_packages / "pip.py").write_text(FAKE_PIP_SOURCE)
    (site_packages / "opl").mkdir()
    for package in RELEASED_PACKAGES:
        (site_packages / "opl" / package).symlink_to(source_directory / package)
    (directory / ".installed").touch()


def read_pip_calls(environment_directory):
    lines = (environment_directory / "pip.log").read_text().splitlines()
    return [json.loads(line) for line in lines]


def run_python(python, source):
    result = subprocess.run([python, "-c", source], cwd="/", capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def forbid_symlinks(monkeypatch):
    """Simulate a read-only file system. File permissions would not stop a test run by root."""

    def raise_read_only_error(link, target):
        raise OSError(errno.EROFS, "Read-only file system", str(link))

    monkeypatch.setattr(Path, "symlink_to", raise_read_only_error)


def test_missing_environment_is_reported(tmp_path):
    with pytest.raises(InvalidInputError, match="not installed"):
        get_interpreter_path(tmp_path)


@pytest.mark.parametrize("was_source_removed", [False, True], ids=["checkout", "installer"])
def test_released_environment_imports_every_package_of_this_release(tmp_path, was_source_removed):
    source_directory = tmp_path / "removed" if was_source_removed else REPOSITORY_DIRECTORY
    create_released_environment(tmp_path, source_directory)

    python = get_interpreter_path(tmp_path)

    project = tomlkit.parse((REPOSITORY_DIRECTORY / "pyproject.toml").read_text())
    for package, directory in project["tool"]["setuptools"]["package-dir"].items():
        path = run_python(python, f"import {package}; print({package}.__file__)")
        assert Path(path).resolve().parent == REPOSITORY_DIRECTORY / directory


def test_requirements_are_updated_once(tmp_path):
    create_released_environment(tmp_path, REPOSITORY_DIRECTORY)

    get_interpreter_path(tmp_path)
    get_interpreter_path(tmp_path)

    (arguments,) = read_pip_calls(tmp_path)
    assert arguments[0] == "install"
    for prefix in ("pydantic>=", "cachetools>=", "onnx=="):
        assert any(argument.startswith(prefix) for argument in arguments), prefix
    assert not any(argument.startswith(("onnxruntime", "flwr")) for argument in arguments)


def test_failed_requirements_update_is_logged_and_retried(tmp_path, caplog):
    create_released_environment(tmp_path, REPOSITORY_DIRECTORY)
    (tmp_path / "offline").touch()

    assert get_interpreter_path(tmp_path) == tmp_path / "bin/python"
    assert "No matching distribution" in caplog.text
    assert "opl-cli engine install" in caplog.text

    (tmp_path / "offline").unlink()
    get_interpreter_path(tmp_path)
    get_interpreter_path(tmp_path)
    assert len(read_pip_calls(tmp_path)) == 2


def test_process_inside_environment_does_not_update_it(tmp_path):
    """`opl-cli train` executes itself in the environment, and then looks it up again."""
    create_released_environment(tmp_path, REPOSITORY_DIRECTORY)
    python = get_interpreter_path(tmp_path)

    output = run_python(
        python,
        "import pathlib, sys\n"
        "from opl.trainers.ort_training.environment import get_interpreter_path\n"
        "print(get_interpreter_path(pathlib.Path(sys.prefix)))",
    )

    assert output == str(python)
    assert len(read_pip_calls(tmp_path)) == 1


def test_read_only_environment_is_usable_if_worker_packages_are_current(tmp_path, monkeypatch):
    create_released_environment(tmp_path, REPOSITORY_DIRECTORY)
    forbid_symlinks(monkeypatch)
    assert get_interpreter_path(tmp_path) == tmp_path / "bin/python"


def test_read_only_environment_with_stale_links_is_reported(tmp_path, monkeypatch):
    create_released_environment(tmp_path, tmp_path / "removed")
    forbid_symlinks(monkeypatch)
    with pytest.raises(StorageError, match="Read-only file system"):
        get_interpreter_path(tmp_path)
