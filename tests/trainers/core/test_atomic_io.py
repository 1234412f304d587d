"""Tests of atomic file writes."""

import os

import pytest

from opl.trainers.core.atomic_io import write_atomically


def test_special_file_is_rejected_and_not_replaced(tmp_path):
    fifo_path = tmp_path / "out.onnx"
    os.mkfifo(fifo_path)
    with pytest.raises(OSError, match=r"Not a regular file.*out\.onnx"):
        write_atomically(fifo_path, b"model")
    assert fifo_path.is_fifo()
    assert list(tmp_path.iterdir()) == [fifo_path]
