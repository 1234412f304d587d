"""Prints the entries of `PINNED_FINGERPRINTS`, and marks those that it lacks.

    python -m benchmarks.pinned_trunks

Run it after a change to a pinned revision or to how a hub model's graph is built. It downloads the
models.
"""

from collections.abc import Iterator

from opl.protocol.schema import DataSchema
from opl.trainers.models.options import ModelSettings, resolve_model_source
from opl.trainers.models.source import create_initial_model
from opl.trainers.models.verification import PINNED_FINGERPRINTS, compute_fingerprint

_RELEASED_SOURCES = {"image": ["hf:timm/mobilenetv3_small_100.lamb_in1k"]}


def iter_schemas() -> Iterator[tuple[str, DataSchema]]:
    for variant in ("", "grid"):
        yield variant, DataSchema(kind="image", shape=(224, 224, 3))
    yield "", DataSchema(kind="text", shape=())
    for frame_count in (64, 128, 256, 512):
        schema = DataSchema(kind="audio", shape=(frame_count, 40), sample_rate=16_000)
        yield f"{frame_count} frames", schema


def main() -> None:
    for variant, schema in iter_schemas():
        sources = [resolve_model_source(alias, schema.kind) for alias in ("small", "large")]
        for source in dict.fromkeys(sources + _RELEASED_SOURCES.get(schema.kind, [])):
            settings = ModelSettings(source=source)
            model = create_initial_model(settings, schema, 0, is_single_label=variant == "grid")
            fingerprint = compute_fingerprint(model.trunk)
            note = "" if fingerprint in PINNED_FINGERPRINTS else " MISSING"
            name = source.split("/")[1].split(".")[0].removesuffix("_100")
            print(f'"{fingerprint}",  # {name} {variant}'.rstrip() + note, flush=True)


if __name__ == "__main__":
    main()
