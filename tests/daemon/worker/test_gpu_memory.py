"""GPU memory in a worker's budget."""

import pytest

from opl.daemon.config.settings import EngineSettings
from opl.daemon.worker.executor import JobExecutor
from opl.daemon.worker.jobs import WorkerConfig
from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MEBIBYTE
from opl.trainers.data.inventory import DataOptions
from opl.trainers.engines.cuda import get_cuda_device


@pytest.fixture
def create_executor(tmp_path, monkeypatch):
    # That function would change the garbage collector and the allocator of the test process.
    monkeypatch.setattr("opl.daemon.worker.executor.freeze_gc_and_limit_arenas", lambda: None)
    monkeypatch.setattr(get_cuda_device(), "arena_bytes", 0)

    def create_with_settings(settings):
        config = WorkerConfig(
            node_directory=tmp_path,
            data=DataOptions(),
            engine="ort",
            thread_count=1,
            gpu=settings.gpu_options,
            is_background=True,
            job_handlers={},
        )
        received_config = WorkerConfig.model_validate_json(config.model_dump_json())
        return JobExecutor(received_config, lambda: 1024 * MEBIBYTE)

    return create_with_settings


def test_arena_beyond_budget_is_refused(create_executor):
    executor = create_executor(EngineSettings(device="cuda", gpu_memory_megabytes=2000))
    with pytest.raises(InvalidInputError, match="512 MiB is the limit"):
        _ = executor.engine


def test_gpu_memory_reduces_batch_memory(create_executor):
    executor = create_executor(EngineSettings())
    _ = executor.engine
    assert executor.get_batch_memory() == 512 * MEBIBYTE
    get_cuda_device().arena_bytes = 512 * MEBIBYTE
    assert executor.get_batch_memory() == 256 * MEBIBYTE
