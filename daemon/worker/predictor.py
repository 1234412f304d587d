"""Predictions, which run in a worker of their own that keeps the latest model loaded."""

from collections.abc import Hashable

from opl.daemon.runtime.allocator import freeze_gc_and_limit_arenas
from opl.daemon.storage.blob_store import BlobStore
from opl.daemon.worker.jobs import PredictJob
from opl.daemon.worker.memory_budget import count_weight_bytes
from opl.protocol.limits import MEBIBYTE
from opl.trainers.camera.samples import CameraSource
from opl.trainers.core.model import Trunk
from opl.trainers.engines.options import GpuOptions
from opl.trainers.engines.ort import OrtEngine
from opl.trainers.inference import ClassificationResult, Classifier

_MIN_MULTITHREADED_BYTES = 2 * MEBIBYTE  # a smaller model finishes before a second thread wakes


class Predictor:
    """Classifies files. A new head on the same trunk reuses the inference session."""

    def __init__(
        self, blob_store: BlobStore, thread_count: int, gpu: GpuOptions, camera_source: CameraSource
    ) -> None:
        self._camera_source = camera_source
        self._blob_store = blob_store
        self._thread_count = thread_count
        self._gpu = gpu
        self._cache_key: Hashable = None
        self._trunk: Trunk | None = None
        self._classifier: Classifier | None = None
        freeze_gc_and_limit_arenas()

    def classify_file(self, job: PredictJob, content: bytes) -> ClassificationResult:
        classifier = self._get_classifier(job)
        classifier.false_alarm_rate = job.false_alarm_rate
        return classifier.classify_file(content, job.suffix, job.columns)

    def _get_classifier(self, job: PredictJob) -> Classifier:
        cache_key = job.model_id, job.excluded_labels
        if self._classifier and cache_key == self._cache_key:
            return self._classifier
        model = self._blob_store.read_model(job.model_id)
        model = model.filter_labels(lambda label: label not in job.excluded_labels)
        if self._classifier and self._trunk is model.trunk:
            self._classifier.head = model.head
        else:
            self._classifier = self._trunk = None  # frees the old session before the new one exists
            is_small = count_weight_bytes(model) < _MIN_MULTITHREADED_BYTES
            engine = OrtEngine(1 if is_small else self._thread_count, self._gpu)
            self._classifier = Classifier(engine, model, self._camera_source)
            self._trunk = model.trunk
        self._cache_key = cache_key
        return self._classifier
