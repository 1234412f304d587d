"""A script that deletes the library files that opl never loads, a fifth of the libraries' size.

Run it with the environment's own Python, before the libraries are compiled.
"""

import shutil
import sysconfig
from pathlib import Path

_UNUSED_PATTERNS = (
    "onnxruntime/capi/libonnxruntime.so*",  # for C programs; the Python module has its own copy
    "onnxruntime/transformers",
    "onnx/backend",
    "onnx/**/*.cc",
    "onnx/**/*.h",
    "numpy/**/*.pyi",
    "numpy/**/tests",
    "numpy/distutils",
    "numpy/f2py",
    "pkg_resources",
    "setuptools*",
    "_distutils_hack",
    "distutils-precedence.pth",
)


def remove_unused_files(packages_directory: Path) -> None:
    paths = [path for pattern in _UNUSED_PATTERNS for path in packages_directory.glob(pattern)]
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


if __name__ == "__main__":
    remove_unused_files(Path(sysconfig.get_path("purelib")))
