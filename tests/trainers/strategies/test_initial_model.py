"""The schema from which every node of a fleet builds the same initial model."""

import random

from opl.protocol.schema import DataSchema
from opl.trainers.strategies.initial_model import select_model_schema


def create_schema(**scalings):
    centres, spreads = zip(*scalings.values(), strict=True)
    return DataSchema(
        kind="rows", shape=(len(scalings),), columns=tuple(scalings), centre=centres, spread=spreads
    )


def test_nodes_with_the_same_columns_choose_one_schema_that_covers_all():
    rng = random.Random(0)
    for _ in range(100):
        schemas = []
        for _ in range(rng.randint(1, 5)):
            spreads = {name: 4.0 ** rng.randint(-6, 6) for name in rng.sample("xyz", 3)}
            scalings = {
                name: (2 * spread * rng.randint(-9, 9), spread) for name, spread in spreads.items()
            }
            schemas.append(create_schema(**scalings))
        (chosen,) = {
            select_model_schema([own], rng.sample(schemas, len(schemas))) for own in schemas
        }
        for schema in schemas:
            for name, centre, spread in zip(
                schema.columns, schema.centre, schema.spread, strict=True
            ):
                index = chosen.columns.index(name)
                assert abs(centre - chosen.centre[index]) + spread <= 4 * chosen.spread[index]
        assert select_model_schema(schemas[:1], schemas[:1]) == schemas[0]


def test_node_without_data_takes_the_columns_that_most_peers_have():
    narrow, wide = create_schema(x=(0, 1)), create_schema(x=(0, 1), y=(0, 1))
    assert select_model_schema([wide, narrow], [wide, narrow]).columns == ("x",)


def test_node_with_unnamed_arrays_chooses_the_schema_of_its_peers():
    table = create_schema(x=(0, 1), y=(8, 4))
    wider_table = create_schema(x=(512, 16), y=(0, 1), z=(0, 1))
    arrays = create_schema(x=(32, 4), y=(0, 1)).model_copy(update={"columns": ()})
    schemas = [table, wider_table, arrays]
    assert select_model_schema([arrays], schemas) == select_model_schema([table], schemas)
    assert select_model_schema([arrays], [arrays]) == arrays


def test_malformed_scaling_of_a_peer_is_ignored():
    own = create_schema(x=(0, 1), y=(8, 4))
    for changes in ({"centre": (1.0,)}, {"spread": (0.0, 1.0)}, {"centre": (1e300, 0.0)}):
        assert select_model_schema([own], [own, own.model_copy(update=changes)]) == own


def test_audio_schema_has_the_lowest_rate_and_the_longest_valid_clip():
    schemas = [
        DataSchema(kind="audio", shape=shape, sample_rate=sample_rate)
        for shape, sample_rate in (((64, 40), 16_000), ((256, 40), 16_000), ((128, 40), 8000))
    ]
    invalid_schemas = [
        DataSchema(kind="audio", shape=shape, sample_rate=sample_rate)
        for shape, sample_rate in (((), 8000), ((99_999, 40), 8000), ((64, 40), 1))
    ]
    for schema in schemas:
        selected = select_model_schema([schema], [*schemas, *invalid_schemas])
        assert (selected.shape, selected.sample_rate) == ((256, 40), 8000)


def test_thermal_cameras_share_a_pixel_range_that_covers_both():
    schemas = [
        DataSchema(kind="image", shape=(32, 32, 1), pixel_range=pixel_range)
        for pixel_range in ((7000, 8000), (7500, 9000))
    ]
    assert {select_model_schema([own], schemas).pixel_range for own in schemas} == {(7000, 9000)}
