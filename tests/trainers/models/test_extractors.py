"""Tests of frozen trunks: small networks in the published layouts, and ONNX feature extractors."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from opl.protocol.errors import InvalidInputError
from opl.trainers.camera.encoder import CellEncoder
from opl.trainers.core.model import Model
from opl.trainers.data.frames import Frame
from opl.trainers.data.inputs import decode_input
from opl.trainers.data.sound import convert_waveform
from opl.trainers.models.export import export_model
from opl.trainers.models.feature_maps import find_feature_maps
from opl.trainers.models.options import RecipeOptions, parse_hub_source, resolve_model_source
from opl.trainers.models.source import load_model
from tests.trainers.models.factories import (
    AUDIO_SCHEMA,
    ENGINE,
    IMAGE_SCHEMA,
    TEXT_SCHEMA,
    create_random_array,
    import_onnx_file,
    write_onnx_file,
)

WIDTH = 8


def load_trunk(path, schema, **options):
    return load_model(str(path), schema, seed=0, options=RecipeOptions(**options)).trunk


def write_model_directory(directory, config, shapes):
    (directory / "config.json").write_text(json.dumps(config))
    rng = np.random.default_rng(0)
    weights = {name: 0.3 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(weights, directory / "model.safetensors")
    return weights


def list_layer_shapes(prefix, norm_names, linear_names):
    shapes = {f"{prefix}.{name}.weight": (WIDTH,) for name in norm_names}
    shapes |= {f"{prefix}.{name}.weight": (WIDTH, WIDTH) for name in linear_names}
    return shapes | {f"{prefix}.{name}.bias": (WIDTH,) for name in (*norm_names, *linear_names)}


@pytest.fixture
def whisper_directory(tmp_path):
    shapes = {
        "embed_positions.weight": (300, WIDTH),
        "conv1.bias": (WIDTH,),
        "conv2.bias": (WIDTH,),
    }
    shapes |= {"conv1.weight": (WIDTH, 80, 3), "conv2.weight": (WIDTH, WIDTH, 3)}
    linear_names = ["fc1", "fc2", *(f"self_attn.{part}_proj" for part in ("q", "k", "v", "out"))]
    for index in range(2):
        norm_names = ["self_attn_layer_norm", "final_layer_norm"]
        shapes |= list_layer_shapes(f"layers.{index}", norm_names, linear_names)
    shapes = {f"model.encoder.{name}": shape for name, shape in shapes.items()}
    write_model_directory(tmp_path, {"model_type": "whisper", "encoder_attention_heads": 2}, shapes)
    return tmp_path


@pytest.mark.parametrize("value_count", [1, 3333, 4000])
def test_features_of_a_clip_do_not_depend_on_its_padding(whisper_directory, value_count):
    waveform = 0.1 * create_random_array(value_count)
    features = []
    for frame_count in (63, 256):
        trunk = load_trunk(whisper_directory, AUDIO_SCHEMA, size=frame_count)
        rows = convert_waveform([waveform], 8000, trunk.architecture.recipe)
        features.append(ENGINE.create_extractor(trunk)(rows[None]))
    np.testing.assert_allclose(*features, atol=1e-4, equal_nan=False)


def test_whisper_trunk_is_exported_and_restored(whisper_directory):
    trunk = load_trunk(whisper_directory, AUDIO_SCHEMA)
    path = whisper_directory / "exported.onnx"
    path.write_bytes(export_model(Model.with_zero_head(trunk, ("a", "b"))))
    assert import_onnx_file(path).trunk.digest == trunk.digest


def test_dinov2_takes_any_size_and_exposes_its_patch_tokens(tmp_path):
    linear_names = [f"attention.attention.{part}" for part in ("query", "key", "value")]
    linear_names += ["attention.output.dense", "mlp.fc1", "mlp.fc2"]
    shapes = list_layer_shapes("encoder.layer.0", ["norm1", "norm2"], linear_names)
    shapes |= {f"encoder.layer.0.layer_scale{number}.lambda1": (WIDTH,) for number in (1, 2)}
    shapes |= {
        "embeddings.cls_token": (1, 1, WIDTH),
        "embeddings.position_embeddings": (1, 17, WIDTH),
        "embeddings.patch_embeddings.projection.weight": (WIDTH, 3, 4, 4),
        "embeddings.patch_embeddings.projection.bias": (WIDTH,),
        "layernorm.weight": (WIDTH,),
        "layernorm.bias": (WIDTH,),
    }
    config = {"model_type": "dinov2", "num_hidden_layers": 1, "num_attention_heads": 2}
    write_model_directory(tmp_path, config, shapes)
    trunk = load_trunk(tmp_path, IMAGE_SCHEMA, size=(12, 22))
    feature_map = find_feature_maps(trunk)["top"]
    assert (feature_map.row_count, feature_map.column_count) == (3, 5)
    assert ENGINE.create_extractor(trunk)(np.zeros((3, 12, 22, 3), np.uint8)).shape == (3, 16)
    # The position embeddings fix the size, so a camera's frames are encoded at that size too.
    frame = Frame.from_pixels(0, np.zeros((48, 64, 3), np.uint8))
    assert {layer.shape for layer in CellEncoder(ENGINE, trunk).encode_frame(frame)} == {(3, 5, 8)}
    with pytest.raises(InvalidInputError, match="size must be at least 4"):
        load_trunk(tmp_path, IMAGE_SCHEMA, size=3)


def test_token_table_averages_only_the_known_words(tmp_path):
    vocabulary = {"[PAD]": 0, "[UNK]": 1, "red": 2, "fox": 3}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["[PAD]", "[UNK]"])
    # Published tables keep the start token of the model that they were distilled from.
    post_processor = {"type": "BertProcessing", "cls": ["[CLS]", 101], "sep": ["[SEP]", 102]}
    document = json.loads(tokenizer.to_str()) | {"post_processor": post_processor}
    (tmp_path / "tokenizer.json").write_text(json.dumps(document))
    weights = write_model_directory(tmp_path, {"model_type": "model2vec"}, {"embeddings": (4, 6)})
    trunk = load_trunk(tmp_path, TEXT_SCHEMA)
    texts = (b"red zebra fox", b"zebra")
    recipe = trunk.architecture.recipe
    batch = np.stack([decode_input(text, ".txt", recipe, trunk.tokenizer) for text in texts])
    total = weights["embeddings"][2:].sum(axis=0)
    expected = [total / np.linalg.norm(total), np.zeros(6)]
    np.testing.assert_allclose(ENGINE.create_extractor(trunk)(batch), expected, atol=0.01)


@pytest.mark.parametrize(
    ("output", "nodes"),
    [
        ("float[N, 12, 8, 8] y", "y = Relu(map)"),
        ("float[N, 8, 8, 12] y", "r = Relu(map)  y = Transpose<perm = [0, 2, 3, 1]>(r)"),
        ("float[N, 12] y", "r = Relu(map)  p = GlobalAveragePool(r)  y = Flatten(p)"),
        (
            "float[N, 64, 12] y",
            "r = Relu(map)  t = Reshape(r, shape)  y = Transpose<perm = [0, 2, 1]>(t)",
        ),
    ],
)
def test_vector_map_or_tokens_become_frozen_features(tmp_path, output, nodes):
    kernel = create_random_array(12, 3, 1, 1)
    graph = f"(float[N, 3, 8, 8] x) => ({output}) {{ map = Conv(x, w)  {nodes} }}"
    path = write_onnx_file(tmp_path / "trunk.onnx", graph, w=kernel, shape=[0, 12, 64])
    model = import_onnx_file(path, IMAGE_SCHEMA)
    images = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), np.uint8)
    expected = (images / 255 @ kernel[:, :, 0, 0].T).clip(0).mean(axis=(1, 2))
    np.testing.assert_allclose(ENGINE.create_extractor(model.trunk)(images), expected, atol=1e-5)
    assert (model.head.labels, model.trunk.architecture.pretrained) == ((), True)


@pytest.mark.parametrize(
    ("name", "width", "output", "expected_label_count"),
    [
        ("y", 10, None, 10),
        ("y", 10, "features", 0),
        ("embedding", 10, None, 0),
        ("y", 64, None, 0),
        ("y", 64, "scores", 64),
        ("logits", 64, None, 64),
    ],
)
def test_linear_output_is_scores_or_features(tmp_path, name, width, output, expected_label_count):
    graph = f"""(float[N, 3, 4, 4] x) => (float[N, {width}] {name}) {{
        f = Flatten(x)  {name} = MatMul(f, w) }}"""
    path = write_onnx_file(tmp_path / "model.onnx", graph, w=create_random_array(48, width))
    model = import_onnx_file(path, IMAGE_SCHEMA, output=output)
    assert len(model.head.labels) == expected_label_count


def test_waveform_extractor_gets_resampled_sound(tmp_path):
    graph = """(float[N, T] x) => (float[N, 4, S] y) {
        column = Unsqueeze(x, axis)  map = Conv<strides = [10]>(column, w)  y = Relu(map) }"""
    path = write_onnx_file(tmp_path / "a.onnx", graph, axis=[1], w=create_random_array(4, 1, 10))
    trunk = load_trunk(path, AUDIO_SCHEMA, sample_rate=32_000, size=100)
    recipe = trunk.architecture.recipe
    assert (recipe.front_end, recipe.shape) == ("waveform", (32_000, 1))
    rows = convert_waveform([0.1 * create_random_array(8000)], 8000, recipe)
    positions = (rows.reshape(-1, 10) @ create_random_array(4, 1, 10)[:, 0].T).clip(0)
    expected = np.concatenate([positions.mean(axis=0), positions.std(axis=0)])
    np.testing.assert_allclose(ENGINE.create_extractor(trunk)(rows[None])[0], expected, atol=1e-4)


def test_preprocessor_config_describes_a_spectrogram_input(tmp_path):
    graph = "(float[N, T, B] x) => (float[N, T, 5] y) { y = MatMul(x, w) }"
    write_onnx_file(tmp_path / "model.onnx", graph, w=create_random_array(32, 5))
    config = {"feature_extractor_type": "ASTFeatureExtractor", "sampling_rate": 16_000}
    config |= {"max_length": 20, "num_mel_bins": 32, "mean": -4.0, "std": 3.0}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    architecture = load_trunk(tmp_path, AUDIO_SCHEMA).architecture
    recipe = architecture.recipe
    assert (recipe.front_end, recipe.shape, recipe.sample_rate) == ("kaldi", (20, 32), 16_000)
    assert (recipe.mean, recipe.std, architecture.width) == ((-4,), (6,), 10)


@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("kind", ["image", "audio", "text"])
def test_size_names_stand_for_pinned_revisions(size, kind):
    assert len(parse_hub_source(resolve_model_source(size, kind)).revision) == 40


def test_hub_source_names_a_file_and_a_revision():
    assert parse_hub_source("hf:a/b/onnx/c.onnx@v2") == ("a/b", "onnx/c.onnx", "v2")
    assert parse_hub_source("hf:a/b") == ("a/b", "", "main")
