"""Builds and caches a Python environment for each framework, and measures its size on disk."""

import hashlib
import json
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

CHECKOUT_DIRECTORY = Path(__file__).resolve().parents[2]
_OPL_PACKAGES = ("protocol", "hwprobe", "trainers", "daemon", "lab", "cli")
_PRUNER_PATH = CHECKOUT_DIRECTORY / "deploy/installer/library_pruner.py"
_BASELINE_REQUIREMENTS = {
    "flower": ("flwr==1.42.*",),
    # p2pfl cannot be imported without the `dp` extra, or with later releases of the other two.
    "p2pfl": ("p2pfl[dp]==0.4.4", "pyarrow<21", "huggingface-hub<1"),
}
_PYTHON_PACKAGES = ("python=3.11", "pip")
# p2pfl requires the bound on NumPy, which also keeps FedAdam in float32.
_PYTORCH_PACKAGES = ("pytorch-cpu=2.13", "numpy<2")
_BUILD_RECORD_NAME = "built.json"  # written last, so it also marks a complete environment
_UNUSED_DIRECTORIES = {"include", "test", "tests", "bin"}
_UNUSED_SUFFIXES = {".pyi", ".h", ".hpp", ".cc", ".cpp", ".a", ".cmake"}


@dataclass(frozen=True)
class FrameworkEnvironment:
    """A virtual environment with one framework installed."""

    path: Path
    installed_bytes: int  # excludes the interpreter and its standard library

    @property
    def python_path(self) -> Path:
        return self.path / "bin/python"


def build_environment(cache_directory: Path, framework: str) -> FrameworkEnvironment:
    if framework == "opl":
        return _build_opl_environment(cache_directory)
    return _build_baseline_environment(cache_directory, framework)


def measure_directory_size(directory: Path) -> int:
    return _sum_file_sizes(_list_files(directory))


def measure_trimmed_size(environment: FrameworkEnvironment, loaded_paths: Iterable[str]) -> int:
    """Return a baseline's size in bytes, counting only the packages and libraries that it loaded.

    This removes more than opl's installer does.
    """
    cache_directory = environment.path.parent
    loaded_roots = {
        _find_package_root(Path(path).resolve()) for path in loaded_paths if path.startswith("/")
    }
    return _sum_file_sizes(
        path
        for path in _list_baseline_files(environment.path)
        if _find_package_root(path) in loaded_roots
        and path.suffix not in _UNUSED_SUFFIXES
        and _UNUSED_DIRECTORIES.isdisjoint(path.relative_to(cache_directory).parts)
    )


def _build_opl_environment(cache_directory: Path) -> FrameworkEnvironment:
    """Build a pruned release as the installer does, with the checkout's current source."""
    path = cache_directory / f"opl-{CHECKOUT_DIRECTORY.name}"
    python_path = path / "bin/python"
    build_inputs = (CHECKOUT_DIRECTORY / "pyproject.toml").read_bytes() + _PRUNER_PATH.read_bytes()
    fingerprint = hashlib.sha256(build_inputs).hexdigest()
    if _read_build_record(path).get("fingerprint") != fingerprint:
        _run_command(sys.executable, "-m", "venv", "--clear", path)
        with TemporaryDirectory() as source_directory:
            _copy_opl_packages(Path(source_directory))
            for name in ("pyproject.toml", "README.md", "LICENSE"):
                shutil.copy(CHECKOUT_DIRECTORY / name, source_directory)
            _run_command(python_path, "-m", "pip", "install", "--quiet", source_directory)
        unpruned_bytes = measure_directory_size(path)
        _run_command(python_path, "-I", "-B", _PRUNER_PATH)
        removed_bytes = unpruned_bytes - measure_directory_size(path)
        _write_build_record(path, {"fingerprint": fingerprint, "trimmed": removed_bytes})
    (package_directory,) = path.glob("lib/*/site-packages/opl")
    shutil.rmtree(package_directory)
    _copy_opl_packages(package_directory)
    _run_command(python_path, "-m", "compileall", "-q", package_directory)
    installed_bytes = measure_directory_size(path) + _read_build_record(path)["trimmed"]
    return FrameworkEnvironment(path, installed_bytes)


def _build_baseline_environment(cache_directory: Path, framework: str) -> FrameworkEnvironment:
    """Build a virtual environment over conda-forge's PyTorch, since PyPI's is a CUDA build."""
    pytorch_prefix = cache_directory / "pytorch"
    _build_conda_environment(cache_directory / "python", *_PYTHON_PACKAGES)
    _build_conda_environment(pytorch_prefix, *_PYTHON_PACKAGES, *_PYTORCH_PACKAGES)
    path = cache_directory / framework
    if not (path / _BUILD_RECORD_NAME).exists():
        venv_options = "--clear", "--without-pip", "--system-site-packages"
        _run_command(pytorch_prefix / "bin/python", "-m", "venv", *venv_options, path)
        requirements = _BASELINE_REQUIREMENTS[framework]
        _run_command(path / "bin/python", "-m", "pip", "install", "--quiet", *requirements)
        _write_build_record(path, {"installed": _sum_file_sizes(_list_baseline_files(path))})
    return FrameworkEnvironment(path, _read_build_record(path)["installed"])


def _build_conda_environment(prefix: Path, *packages: str) -> None:
    if (prefix / _BUILD_RECORD_NAME).exists():
        return
    shutil.rmtree(prefix, ignore_errors=True)
    options = "--quiet", "--yes", "-p", prefix, "-c", "conda-forge"
    _run_command("micromamba", "create", *options, *packages)
    library_directory = prefix / "lib/python3.11"
    _run_command(prefix / "bin/python", "-m", "compileall", "-qq", library_directory, check=False)
    _write_build_record(prefix, {})


def _copy_opl_packages(destination: Path) -> None:
    ignore_bytecode = shutil.ignore_patterns("__pycache__")
    for package in _OPL_PACKAGES:
        shutil.copytree(CHECKOUT_DIRECTORY / package, destination / package, ignore=ignore_bytecode)


def _list_baseline_files(environment_path: Path) -> list[Path]:
    """Return the virtual environment's files, and those that PyTorch adds to conda's Python."""
    pytorch_prefix = environment_path.parent / "pytorch"
    python_packages = _read_conda_packages(environment_path.parent / "python")
    pytorch_paths = (
        pytorch_prefix / relative_path
        for name, relative_paths in _read_conda_packages(pytorch_prefix).items()
        if name not in python_packages
        for relative_path in relative_paths
    )
    pytorch_files = [path.resolve() for path in pytorch_paths if _is_regular_file(path)]
    return _list_files(environment_path) + pytorch_files


def _read_conda_packages(prefix: Path) -> dict[str, list[str]]:
    """Return each installed package's file paths, relative to `prefix`."""
    records = (json.loads(path.read_text()) for path in prefix.glob("conda-meta/*.json"))
    return {record["name"]: record["files"] for record in records}


def _find_package_root(path: Path) -> Path:
    """Return the top-level Python package that contains `path`, or else `path`."""
    return next((parent for parent in path.parents if parent.parent.name == "site-packages"), path)


def _list_files(directory: Path) -> list[Path]:
    return list(filter(_is_regular_file, directory.rglob("*")))


def _is_regular_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _sum_file_sizes(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _read_build_record(environment_path: Path) -> dict:
    path = environment_path / _BUILD_RECORD_NAME
    return json.loads(path.read_text()) if path.exists() else {}


def _write_build_record(environment_path: Path, record: dict) -> None:
    (environment_path / _BUILD_RECORD_NAME).write_text(json.dumps(record))


def _run_command(*command: object, check: bool = True) -> None:
    subprocess.run(list(map(str, command)), check=check, stdout=sys.stderr)
