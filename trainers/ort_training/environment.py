"""Installs and updates the Python environment in which the `ort-training` engine runs.

onnxruntime-training has the same import name as the stock runtime, so the two cannot share an
environment. This one has its own copy of opl's requirements, and symbolic links to opl's packages,
so that a worker runs the same release as its daemon. An upgrade of opl can move or add packages and
change the requirements, so both are checked before each use.
"""

import fcntl
import logging
import os
import platform
import shutil
import subprocess
import sys
from importlib import metadata, util
from pathlib import Path

from opl.protocol.errors import (
    InvalidInputError,
    OplError,
    StorageError,
    UnavailableError,
    format_error,
)

_RUNTIME_REQUIREMENT = "onnxruntime-training-cpu==1.19.2"  # its last release
_RUNTIME_DEPENDENCIES = ("onnx==1.16.2", "numpy<2.1", "flatbuffers", "packaging")
_SUPPORTED_PYTHON_VERSIONS = ((3, 12), (3, 11), (3, 10))  # those with wheels of the runtime
_WORKER_PACKAGES = ("protocol", "hwprobe", "trainers", "daemon")
_LINKED_PACKAGES = (*_WORKER_PACKAGES, "lab", "cli")
# Exists once the installation is complete. It lists the installed requirements, or is empty if
# they are unknown.
_MARKER_FILE_NAME = ".installed"
# An update delays the daemon's start, which systemd limits to 300 seconds.
_UPDATE_TIMEOUT_SECONDS = 120.0

_logger = logging.getLogger("opl")


def get_interpreter_path(environment_directory: Path) -> Path:
    """Return the environment's interpreter, after updating the environment to this release.

    The first call after an upgrade may run pip, and so block for `_UPDATE_TIMEOUT_SECONDS`.
    """
    marker_path = environment_directory / _MARKER_FILE_NAME
    if not marker_path.exists():
        raise InvalidInputError(
            f"the ort-training engine is not installed in {environment_directory}"
        )
    # A process in the environment was started by one that updated it, and has no metadata for opl.
    if not environment_directory.samefile(sys.prefix):
        try:
            with marker_path.open() as marker:
                fcntl.flock(marker, fcntl.LOCK_EX)  # several nodes may share the environment
                _link_packages(environment_directory)
                _update_requirements(environment_directory, marker.read().splitlines())
        except OSError as error:
            raise StorageError(
                f"cannot update the ort-training environment {environment_directory} "
                f"to this release: {format_error(error)}"
            ) from error
    return _get_python_path(environment_directory)


def install_environment(environment_directory: Path) -> None:
    """Create the environment, or repair and update an existing one."""
    if platform.machine() != "x86_64":
        raise InvalidInputError(
            f"onnxruntime-training is built only for x86_64, not {platform.machine()}; "
            "use the ort engine"
        )
    python = _get_python_path(environment_directory)
    marker_path = environment_directory / _MARKER_FILE_NAME
    _run_command(
        "create the environment", _find_supported_python(), "-m", "venv", environment_directory
    )
    marker_path.unlink(missing_ok=True)
    requirements = _list_requirements()
    _run_pip_install("install opl's requirements", python, *requirements)
    _run_pip_install("install onnxruntime-training", python, "--no-deps", _RUNTIME_REQUIREMENT)
    for site_packages in _find_site_packages(environment_directory):
        # This module imports PyTorch, several gigabytes, for subpackages that opl never uses.
        for module_path in site_packages.glob("onnxruntime/training/__init__.py"):
            module_path.write_text("")
    _link_packages(environment_directory)
    _run_command("load the engine", python, "-c", "import opl.trainers.ort_training.engine")
    marker_path.write_text("\n".join(requirements))


def _get_python_path(environment_directory: Path) -> Path:
    return environment_directory.absolute() / "bin" / "python"


def _find_site_packages(environment_directory: Path) -> list[Path]:
    """Return one directory for each Python version with which the environment was installed."""
    return list(environment_directory.glob("lib/python*/site-packages"))


def _find_supported_python() -> str:
    if sys.version_info[:2] in _SUPPORTED_PYTHON_VERSIONS:
        return sys.executable
    for major, minor in _SUPPORTED_PYTHON_VERSIONS:
        if python := shutil.which(f"python{major}.{minor}"):
            return python
    raise InvalidInputError(
        "onnxruntime-training needs Python 3.10, 3.11 or 3.12, "
        f"not {platform.python_version()}; install one of them"
    )


def _link_packages(environment_directory: Path) -> None:
    """Point the environment's `opl` packages at those of this process."""
    for site_packages in _find_site_packages(environment_directory):
        for package in _LINKED_PACKAGES:
            spec = util.find_spec(f"opl.{package}")
            assert spec and spec.origin
            try:
                _update_symlink(site_packages / "opl" / package, Path(spec.origin).parent.resolve())
            except OSError as error:
                # A service may have only read access, and its worker needs no other package.
                if package in _WORKER_PACKAGES:
                    raise
                _logger.debug("cannot link opl.%s: %s", package, format_error(error))


def _update_symlink(link: Path, target: Path) -> None:
    """Point `link` at `target`, atomically because other processes may be importing through it."""
    if link.resolve() == target:
        return
    link.parent.mkdir(exist_ok=True)
    temporary_link = link.with_suffix(".new")
    temporary_link.unlink(missing_ok=True)
    temporary_link.symlink_to(target)
    temporary_link.replace(link)


def _list_requirements() -> list[str]:
    """Return the dependencies of the training runtime and of opl, without the stock runtime."""
    opl_requirements = [
        requirement
        for requirement in metadata.requires("opl") or []
        if "extra ==" not in requirement and not requirement.startswith("onnxruntime")
    ]
    return [*_RUNTIME_DEPENDENCIES, *opl_requirements]


def _update_requirements(environment_directory: Path, installed_requirements: list[str]) -> None:
    """Install this release's requirements, if they differ from `installed_requirements`.

    pip uses the network only for a requirement that is not satisfied. A failure is logged and not
    raised, because the engine may not import the library in question. The next call tries again.
    """
    requirements = _list_requirements()
    marker_path = environment_directory / _MARKER_FILE_NAME
    if requirements == installed_requirements or not os.access(marker_path, os.W_OK):
        return
    try:
        _run_pip_install(
            f"update the libraries in {environment_directory}",
            _get_python_path(environment_directory),
            "--retries=1",
            *requirements,
            timeout_seconds=_UPDATE_TIMEOUT_SECONDS,
        )
    except OplError as error:
        _logger.warning("%s; if the engine fails, run `opl-cli engine install`", error)
    else:
        marker_path.write_text("\n".join(requirements))


def _run_pip_install(
    action: str, python: Path, *arguments: str, timeout_seconds: float | None = None
) -> None:
    # -I keeps the working directory off the module path.
    pip_install = (python, "-I", "-m", "pip", "install", "--quiet", "--disable-pip-version-check")
    _run_command(action, *pip_install, *arguments, timeout_seconds=timeout_seconds)


def _run_command(action: str, *command: str | Path, timeout_seconds: float | None = None) -> None:
    """Run `command`. If it fails, raise an error that names `action` and the last output line."""
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, check=False, timeout=timeout_seconds
        )
    except subprocess.TimeoutExpired as error:
        raise UnavailableError(f"cannot {action}: timed out after {error.timeout:g} s") from None
    if result.returncode:
        cause = (result.stderr.strip() or result.stdout.strip()).rpartition("\n")[2]
        raise UnavailableError(f"cannot {action}: {cause}")
