"""Building and activating releases.

A release is one Python environment. A new one is built beside the one that is running.
"""

import hashlib
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

from installer.paths import (
    CHECKOUT_DIRECTORY,
    COMMAND_LINKS,
    CURRENT_RELEASE_LINK,
    RELEASES_DIRECTORY,
    RUNTIME_WHEEL_DIRECTORY,
)
from installer.system import InstallerError, print_line, run_command, try_command

# The files and packages that a release is built from. .dockerignore lists them too.
SOURCE_NAMES = (
    "pyproject.toml",
    "README.md",
    "LICENSE",
    "protocol",
    "hwprobe",
    "trainers",
    "daemon",
    "lab",
    "cli",
)
# It loads the programs, and trains a small model for one step.
TRIAL_SCRIPT = """
import opl.cli.main, opl.daemon.app.service, opl.daemon.worker.executor
from opl.cli.diagnostics.engine_probe import check_training_step
from opl.trainers.engines.load import load_engine
from opl.trainers.engines.options import GpuOptions
check_training_step(load_engine("ort", 1, GpuOptions("cpu")))
"""

_COMPLETION_MARKER = ".complete"
_MEDIA_MARKER = ".media"
_NUMPY_1_MESSAGE = "compiled using NumPy 1.x"  # numpy 2 prints this when such a module loads it
_MEGABYTE = 10**6
_REQUIRED_SPACE_BYTES = 700 * _MEGABYTE  # for the wheels and their unpacked contents
_FLOWER_SPACE_BYTES = 300 * _MEGABYTE
_MEDIA_SPACE_BYTES = 200 * _MEGABYTE


def find_stored_wheel() -> Path | None:
    return next(RUNTIME_WHEEL_DIRECTORY.glob("*.whl"), None)


def build_release(runtime_wheel: Path | None, *, needs_flower: bool, needs_media: bool) -> Path:
    """Return the directory of this checkout's release, building it unless it is complete.

    The release inherits the current one's extras.
    """
    needs_flower = needs_flower or (CURRENT_RELEASE_LINK / "bin/flwr").exists()
    extras = "[flower]" * needs_flower
    release_directory = RELEASES_DIRECTORY / _compute_fingerprint(runtime_wheel, extras)
    if not (release_directory / _COMPLETION_MARKER).exists():
        shutil.rmtree(release_directory, ignore_errors=True)
        RELEASES_DIRECTORY.mkdir(parents=True, exist_ok=True)
        _check_free_space(_REQUIRED_SPACE_BYTES + _FLOWER_SPACE_BYTES * needs_flower)
        print_line("Installing opl and its libraries, which takes some minutes on a board…")
        try:
            _create_environment(release_directory, runtime_wheel, extras)
        except BaseException:
            shutil.rmtree(release_directory, ignore_errors=True)
            raise
        _write_marker(release_directory / _COMPLETION_MARKER)
    if needs_media or any(CURRENT_RELEASE_LINK.glob("lib/*/site-packages/pillow_heif")):
        add_media_extra(release_directory)
    return release_directory


def add_media_extra(release_directory: Path) -> None:
    """Install the decoders into the release, which may be running. No other library uses them."""
    if (release_directory / _MEDIA_MARKER).exists():
        return
    _check_free_space(_MEDIA_SPACE_BYTES)
    print_line("Installing the decoders for cameras, microphones and media files…")
    package_paths = [str(path) for path in release_directory.glob("lib/*/site-packages")]
    (distribution,) = metadata.distributions(name="opl", path=package_paths)
    requirements = [
        requirement.partition(";")[0]
        for requirement in distribution.requires or ()
        if 'extra == "media"' in requirement
    ]
    _install_requirements(release_directory, "the decoders", *requirements)
    _compile_libraries(release_directory)
    _write_marker(release_directory / _MEDIA_MARKER)


def has_gpu_runtime(release_directory: Path) -> bool:
    pattern = "lib/*/site-packages/onnxruntime/capi/libonnxruntime_providers_cuda.so"
    return any(release_directory.glob(pattern))


def _write_marker(marker_path: Path) -> None:
    run_command("write the release to disk", "sync", "--file-system", marker_path.parent)
    marker_path.touch()


def _compute_fingerprint(runtime_wheel: Path | None, extras: str) -> str:
    """Hash everything that determines a release's contents, except the libraries' versions."""
    wheel_name = runtime_wheel.name if runtime_wheel else None
    digest = hashlib.sha256(f"{sys.version_info[:2]} {wheel_name}{extras}".encode())
    for path in sorted(_iter_files(SOURCE_NAMES)):
        content = (CHECKOUT_DIRECTORY / path).read_bytes()
        digest.update(bytes(path) + hashlib.sha256(content).digest())
    return digest.hexdigest()[:12]


def _check_free_space(required_bytes: int) -> None:
    free_bytes = shutil.disk_usage(RELEASES_DIRECTORY).free
    if free_bytes < required_bytes:
        raise InstallerError(
            f"{RELEASES_DIRECTORY} has {free_bytes // _MEGABYTE} MB free, "
            f"and a release needs {required_bytes // _MEGABYTE} MB"
        )


def _create_environment(release_directory: Path, runtime_wheel: Path | None, extras: str) -> None:
    python = (release_directory / "bin/python", "-I", "-B")
    run_command("create a Python environment", sys.executable, "-m", "venv", release_directory)
    # Building in the user's checkout would leave files there that belong to root.
    with TemporaryDirectory() as source_directory:
        _copy_files(SOURCE_NAMES, Path(source_directory))
        requirements = [source_directory + extras]
        if runtime_wheel:
            _remove_runtime_requirement(Path(source_directory, "pyproject.toml"))
            requirements.append(str(runtime_wheel))
        _install_requirements(release_directory, "opl", *requirements)
        # JetPack 6's wheels need numpy 1, and their metadata does not say so.
        if runtime_wheel and (
            _NUMPY_1_MESSAGE in try_command(*python, "-c", "import onnxruntime").stderr
        ):
            print_line(f"{runtime_wheel.name} needs numpy 1. Installing libraries to match…")
            _install_requirements(release_directory, "opl with numpy 1", *requirements, "numpy<2")
    run_command("prune the libraries", *python, Path(__file__).with_name("library_pruner.py"))
    _compile_libraries(release_directory)
    run_command("run the new release", *python, "-c", TRIAL_SCRIPT)
    store_installer(release_directory)


def _remove_runtime_requirement(project_path: Path) -> None:
    """Every build of ONNX Runtime installs the same files, so a release must have only one."""
    project_path.write_bytes(re.sub(rb'(?m)^ +"onnxruntime\b.*\n', b"", project_path.read_bytes()))


def _install_requirements(release_directory: Path, description: str, *requirements: str) -> None:
    pip = (release_directory / "bin/python", "-I", "-m", "pip", "--disable-pip-version-check")
    pip_install = (*pip, "install", "--no-cache-dir", "--no-compile")
    environment = {"TMPDIR": "/var/tmp", **os.environ}  # /tmp may be in a small board's RAM
    run_command(f"install {description}", *pip_install, *requirements, env=environment)


def _compile_libraries(release_directory: Path) -> None:
    """The service cannot write bytecode here, and would compile everything at each start."""
    compileall = (release_directory / "bin/python", "-I", "-m", "compileall", "-q", "-j0")
    run_command("compile the libraries", *compileall, release_directory / "lib")


def store_installer(release_directory: Path) -> None:
    """Copy this checkout into the release, where `opl-cli source add` runs its installer."""
    source_directory = release_directory / "source"
    if source_directory != CHECKOUT_DIRECTORY:
        shutil.rmtree(source_directory, ignore_errors=True)
        _copy_files((*SOURCE_NAMES, "deploy"), source_directory)
        (source_directory / "deploy/install.sh").chmod(0o755)


def _copy_files(names: Iterable[str], output_directory: Path) -> None:
    for path in _iter_files(names):
        (output_directory / path.parent).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(CHECKOUT_DIRECTORY / path, output_directory / path)


def _iter_files(names: Iterable[str]) -> Iterator[Path]:
    """Yield the path of each file at or below `names`, relative to the checkout."""
    for name in names:
        root = CHECKOUT_DIRECTORY / name
        for path in (root, *root.rglob("*")):
            if path.is_file() and path.parent.name != "__pycache__":
                yield path.relative_to(CHECKOUT_DIRECTORY)


def get_current_release() -> Path | None:
    return CURRENT_RELEASE_LINK.resolve() if CURRENT_RELEASE_LINK.exists() else None


def activate_release(release_directory: Path) -> None:
    """Point the `current` link, and with it the installed commands, at `release_directory`."""
    _replace_symlink(CURRENT_RELEASE_LINK, release_directory)
    for link in COMMAND_LINKS:
        _replace_symlink(link, CURRENT_RELEASE_LINK / "bin" / link.name)


def _replace_symlink(link: Path, target: Path) -> None:
    """Point `link` at `target` atomically."""
    temporary_link = link.with_suffix(".new")
    temporary_link.unlink(missing_ok=True)
    temporary_link.symlink_to(target)
    temporary_link.replace(link)


def remove_other_releases(release_directory: Path) -> None:
    for other_directory in set(RELEASES_DIRECTORY.iterdir()) - {release_directory}:
        shutil.rmtree(other_directory)


def store_runtime_wheel(runtime_wheel: Path) -> None:
    """Keep a copy of `runtime_wheel` for later upgrades, replacing any stored wheel."""
    if runtime_wheel.parent != RUNTIME_WHEEL_DIRECTORY:
        shutil.rmtree(RUNTIME_WHEEL_DIRECTORY, ignore_errors=True)
        RUNTIME_WHEEL_DIRECTORY.mkdir()
        shutil.copy(runtime_wheel, RUNTIME_WHEEL_DIRECTORY)
