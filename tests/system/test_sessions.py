"""One real neighbour, and learners that send raw protocol messages."""

import asyncio
import ssl
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from itertools import pairwise

import aiohttp
import numpy as np
import onnx
import pytest
from onnx.helper import make_graph, make_node

from opl.daemon.config.credentials import NodeCredentials
from opl.protocol import limits
from opl.protocol.identity import FleetIdentity
from opl.trainers.core.serialization import pack_bfloat16, unpack_arrays, unpack_bfloat16
from opl.trainers.core.weight_vector import UpdateLayout
from tests.system.driver import (
    get_event_details,
    get_worker_processes,
    start_node,
    wait_until,
    wait_until_settled,
)
from tests.system.forked_processes import ForkedDaemons
from tests.system.protocol_client import (
    build_test_model,
    connect_client,
    create_credentials,
    open_session,
    split_into_shards,
)

SHARED_LABELS = ["coat", "dress"]
TRAIN_FIELDS = {"batch": 32, "optimiser": "sgd", "rate": 0.01}


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with ForkedDaemons(tmp_path_factory.mktemp("sessions")) as fleet:
        daemon = start_node(
            fleet, [*SHARED_LABELS, "trouser"], count=200, data__share=SHARED_LABELS
        )
        daemon.port, daemon.fleet = wait_until_settled(daemon)["port"], fleet.fleet
        yield daemon
        assert daemon.stop() == 0
        assert "Traceback" not in daemon.log_path.read_text()


@pytest.fixture(autouse=True)
def fail_on_leaked_session(node):
    yield
    wait_until(lambda: not node.client.sessions(), 10)


def open_node_session(node):
    return open_session(node.port, node.fleet, SHARED_LABELS)


def get_block_names(model):
    return [block.name for block in model.trunk.architecture.blocks]


async def start_long_training(node, learner, model):
    """Request 100 epochs, and return once the job reports progress."""
    await learner.send_message("train", blocks=get_block_names(model), epochs=100, **TRAIN_FIELDS)
    await asyncio.to_thread(wait_until, lambda: node.client.sessions()[0]["progress"] > 0)


def is_cpu_idle(node):
    cpu_seconds_before = node.get_cpu_seconds()
    time.sleep(0.5)
    return node.get_cpu_seconds() - cpu_seconds_before < 0.03


def unpack_update(layout, reply):
    """Return the arrays in the payload of `reply`, by weight name."""
    return layout.create_views(unpack_bfloat16(reply["content"], layout.size))


async def test_every_request_is_answered(node):
    model = build_test_model(SHARED_LABELS)
    blocks = get_block_names(model)
    layout = UpdateLayout(model, tuple(blocks))
    weights = layout.flatten_weights(model.weights)
    async with open_node_session(node) as learner:
        await learner.upload_model(model)
        summary = await learner.send_request("summarise", labels=SHARED_LABELS)
        assert summary["counts"].keys() == set(SHARED_LABELS)
        assert unpack_arrays(summary["content"])["means"].shape == model.head.weight.shape

        shares = dict.fromkeys(SHARED_LABELS, 1)
        update = await learner.send_request(
            "gradient", pack_bfloat16(weights), blocks=blocks, batch=16, shares=shares
        )
        assert update["loss"] == pytest.approx(np.log(2), abs=1e-4)
        assert unpack_update(layout, update)["head.weight"].any()

        train_reply = await learner.send_request("train", blocks=blocks, epochs=4, **TRAIN_FIELDS)
        trained_weights = pack_bfloat16(
            weights + unpack_bfloat16(train_reply["content"], layout.size)
        )
        evaluation = await learner.send_request("evaluate", trained_weights, blocks=blocks)
        correct_count = sum(metrics["correct"] for metrics in evaluation["labels"].values())
        sample_count = sum(metrics["count"] for metrics in evaluation["labels"].values())
        assert correct_count > 0.7 * sample_count > 0
        assert (await learner.send_request("offer"))["reason"] == "nothing_to_offer"


async def test_unshared_label_is_never_used(node):
    model = build_test_model([*SHARED_LABELS, "trouser"])
    layout = UpdateLayout(model, ())
    async with connect_client(
        node.port, create_credentials(node.fleet).client_context, "presence"
    ) as client:
        profile = await client.send_request("hello", port=node.port)
        assert profile["labels"].keys() == set(SHARED_LABELS)
    async with connect_client(node.port, create_credentials(node.fleet).client_context) as learner:
        refusal = await learner.send_request("invite", labels=["trouser"])
        assert refusal["reason"] == "nothing_to_offer"
    async with open_node_session(node) as learner:
        await learner.upload_model(model)
        summary = await learner.send_request("summarise", labels=model.head.labels)
        assert "trouser" not in summary["counts"]
        assert (await learner.send_request("evaluate"))["labels"].keys() == set(SHARED_LABELS)
        weights = pack_bfloat16(layout.flatten_weights(model.weights))
        shares = {"trouser": 1, "coat": 0.01}
        update = await learner.send_request("gradient", weights, blocks=[], batch=16, shares=shares)
        # With a zero head, a label's bias gradient is 1/3 only if the batch has no sample of it.
        bias = unpack_update(layout, update)["head.bias"]
        assert bias[model.head.labels.index("trouser")] == pytest.approx(1 / 3, abs=0.01)
        train_reply = await learner.send_request(
            "train", blocks=[], epochs=1, steps=1, **TRAIN_FIELDS
        )
        assert unpack_update(layout, train_reply)["head.bias"][2] == pytest.approx(
            -0.01 / 3, rel=0.02
        )


async def test_damaged_shard_is_fetched_again(node):
    model = build_test_model(SHARED_LABELS, seed=2)
    manifest, shards = split_into_shards(model)
    damaged_digest = manifest["parts"]["weights"]["shards"][0]
    async with open_node_session(node) as learner:
        await learner.upload_model(build_test_model(SHARED_LABELS))
        for digest in (await learner.send_request("load", manifest=manifest))["digests"]:
            content = shards[digest][::-1] if digest == damaged_digest else shards[digest]
            await learner.send_message("shard", content, digest=digest)
        assert (await learner.receive_message())["digests"] == [damaged_digest]
        reply = await learner.send_request("shard", shards[damaged_digest], digest=damaged_digest)
        assert reply["digests"] == []
        assert await learner.upload_model(model) == []
        (node.directory.blobs_path / damaged_digest).write_bytes(b"corrupt")
        assert await learner.upload_model(model) == [damaged_digest]


async def test_interrupted_transfer_resumes_within_a_shard(node):
    model = build_test_model(SHARED_LABELS, "resnet26", seed=3)
    manifest, shards = split_into_shards(model)
    async with open_node_session(node) as learner:
        await learner.upload_model(build_test_model(SHARED_LABELS, "resnet26", seed=4))
        digests = (await learner.send_request("load", manifest=manifest))["digests"]
        for digest in digests[:3]:
            await learner.send_message("shard", shards[digest], digest=digest)
        await learner.send_message("shard", shards[digests[3]][:1000], digest=digests[3], more=True)
        await asyncio.to_thread(wait_until, (node.directory.blobs_path / digests[2]).exists)
        assert (await learner.websocket.receive_json())["type"] == "heartbeat"
    await asyncio.to_thread(wait_until, lambda: node.client.sessions() == [])
    async with open_node_session(node) as learner:
        request = await learner.send_request("load", manifest=manifest)
        assert (request["digests"], request["held"]) == (digests[3:], {digests[3]: 1000})
        await learner.send_message("shard", shards[digests[3]][1000:], digest=digests[3])
        for digest in digests[4:]:
            await learner.send_message("shard", shards[digest], digest=digest)
        assert (await learner.receive_message())["digests"] == []


async def test_untrained_built_in_trunk_is_not_transferred(node):
    fleet = NodeCredentials.load(node.directory).fleet
    model = build_test_model(SHARED_LABELS, "mobilenetv2", seed=fleet.seed)
    parts = split_into_shards(model)[0]["parts"]
    async with open_node_session(node) as learner:
        assert (
            await learner.upload_model(model)
            == parts["architecture"]["shards"] + parts["head"]["shards"]
        )


async def test_read_timeout_frees_the_slot_and_stops_the_job(node):
    model = build_test_model(SHARED_LABELS)
    async with open_node_session(node) as learner:
        await learner.upload_model(model)
        await start_long_training(node, learner, model)
        (worker,) = get_worker_processes(node)
        worker.suspend()  # so that the job outlasts the read timeout on any machine
        learner.heartbeat_task.cancel()
        reply = await learner.receive_message()
        worker.resume()
        assert reply["type"] == "disconnected"
        wait_until(lambda: not node.client.sessions(), 10)
    wait_until(lambda: is_cpu_idle(node), 10)


async def test_disconnection_stops_the_job(node):
    model = build_test_model(SHARED_LABELS, "vgg16")
    async with open_node_session(node) as learner:
        await learner.upload_model(model)
        await start_long_training(node, learner, model)
    await asyncio.to_thread(wait_until, lambda: is_cpu_idle(node), 30)


async def test_worker_death_ends_only_the_session(node):
    model = build_test_model(SHARED_LABELS)
    async with open_node_session(node) as learner:
        await learner.upload_model(model)
        await learner.send_request("evaluate")
        await learner.send_message(
            "train", blocks=get_block_names(model), epochs=100, **TRAIN_FIELDS
        )
        await asyncio.to_thread(wait_until, lambda: node.client.sessions()[0]["doing"] == "train")
        worker = get_worker_processes(node)[0]
        worker.kill()
        assert (await learner.receive_message())["detail"] == f"the worker died (PID {worker.pid})"
    async with open_node_session(node) as learner:
        await learner.upload_model(model)
        assert (await learner.send_request("evaluate"))["type"] == "evaluated"


async def test_client_without_a_fleet_certificate_is_rejected(node):
    anonymous_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    other_fleet_context = create_credentials(FleetIdentity.generate_random()).client_context
    for tls_context in (anonymous_context, other_fleet_context):
        tls_context.check_hostname, tls_context.verify_mode = False, ssl.CERT_NONE
        for path in ("presence", "session"):
            with pytest.raises(aiohttp.ClientConnectionError):
                async with connect_client(node.port, tls_context, path):
                    pass


def build_oversized_manifest():
    manifest, _ = split_into_shards(build_test_model(SHARED_LABELS))
    shard_count = limits.MAX_MODEL_BYTES // limits.SHARD_BYTES + 1
    manifest["parts"]["weights"] = {
        "size": shard_count * limits.SHARD_BYTES,
        "shards": ["0" * 64] * shard_count,
    }
    return manifest


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"type": "load", "manifest": build_oversized_manifest()}, "over 512 MiB"),
        ({"type": "summarise", "labels": list(map(str, range(1001)))}, "at most 1000"),
        ({"type": "summarise", "labels": ["x" * 129]}, "128 characters"),
        ({"type": "train", "blocks": [], "epochs": 101, **TRAIN_FIELDS}, "epochs"),
        ({"type": "train", "blocks": [], "epochs": 1, **TRAIN_FIELDS, "batch": 15}, "batch"),
        ({"type": "gradient", "blocks": [], "batch": 1025, "shares": {"coat": 1}}, "batch"),
        ({"type": "evaluate", "payload": 10**9}, "oversized payload"),
        ({"type": "evaluate", "blocks": ["x" * 100] * 20_000}, "bad frame"),
        ({"type": "accept"}, "while the session was ready"),
    ],
)
async def test_input_over_a_limit_ends_only_that_session(node, message, cause):
    model = build_test_model(SHARED_LABELS)
    async with open_node_session(node) as other_learner, open_node_session(node) as learner:
        await other_learner.upload_model(model)
        await learner.upload_model(model)
        with suppress(ConnectionError):
            await learner.websocket.send_json(message)
        reply = await learner.receive_message()
        if cause == "bad frame":
            assert reply["type"] == "disconnected"
        else:
            assert (reply["reason"], cause in reply["detail"]) == ("fault", True)
        assert (await other_learner.send_request("evaluate"))["type"] == "evaluated"


async def test_message_rate_over_the_limit_ends_the_session(node):
    async with open_node_session(node) as learner:
        receive_task = asyncio.create_task(learner.receive_message())
        with suppress(ConnectionError):
            while not receive_task.done():
                for _ in range(limits.MAX_MESSAGES_PER_SECOND):
                    await learner.websocket.send_str('{"type":"heartbeat"}')
                await asyncio.sleep(0)
        await receive_task
    wait_until(
        lambda: any("messages a second" in line for line in get_event_details(node, "helped"))
    )


async def test_payload_below_the_minimum_rate_ends_the_session(node):
    manifest, _ = split_into_shards(build_test_model(SHARED_LABELS, seed=3))
    async with open_node_session(node) as learner:
        digests = (await learner.send_request("load", manifest=manifest))["digests"]
        await learner.websocket.send_json({"type": "shard", "digest": digests[0], "payload": 100})
        receive_task = asyncio.create_task(learner.receive_message())
        for _ in range(99):
            if not (await asyncio.wait([receive_task], timeout=0.5))[0]:
                with suppress(ConnectionError):
                    await learner.websocket.send_bytes(b"x")
        assert receive_task.result()["type"] == "disconnected"


def append_operators(model, *nodes, constants=()):
    """Return `model` with the ONNX `nodes` inserted between its features and its output."""
    proto = onnx.load_from_string(model.trunk.graph)
    for operator in proto.graph.node:
        operator.output[:] = ["inner" if name == "features" else name for name in operator.output]
    proto.graph.node.extend(nodes)
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for array, name in constants
    )
    return replace(model, trunk=replace(model.trunk, graph=proto.SerializeToString()))


def iter_unsafe_models():
    """Yield each unsafe model, after a fragment of the error that rejects it."""
    model = build_test_model(SHARED_LABELS)
    nan_weights = {name: np.full_like(value, np.nan) for name, value in model.trunk.weights.items()}
    yield "not finite", model.with_weights(nan_weights)
    body = make_graph([], "body", [], [])
    yield (
        "subgraph",
        append_operators(model, make_node("Loop", ["", "", "inner"], ["features"], body=body)),
    )
    tensor_names = ["inner", *(f"r{index + 1}" for index in range(10_001))]
    chain = [make_node("Relu", [source], [target]) for source, target in pairwise(tensor_names)]
    yield "operators", append_operators(model, *chain, make_node("Relu", ["r10001"], ["features"]))
    yield (
        "memory",
        append_operators(
            model,
            make_node("Expand", ["inner", "huge"], ["wide"]),
            make_node("ReduceMax", ["wide"], ["features"], axes=[0, 1], keepdims=0),
            constants=[(np.array([10**5, 10**5, 1, 1]), "huge")],
        ),
    )


@pytest.mark.parametrize(
    ("cause", "model"), list(iter_unsafe_models()), ids=lambda value: str(value)[:12]
)
async def test_unsafe_model_is_refused(node, cause, model):
    async with open_node_session(node) as learner:
        await learner.upload_model(model)
        reply = await learner.send_request("evaluate")
        assert reply["reason"] == "unsupported"
        assert cause in reply["detail"]


async def test_ninth_learner_is_refused_with_a_retry_time_and_stays_first_in_the_queue(node):
    ninth_context, tenth_context = (create_credentials(node.fleet).client_context for _ in range(2))

    async def send_invitation(tls_context):
        async with connect_client(node.port, tls_context) as learner:
            return await learner.send_request("invite", labels=SHARED_LABELS)

    async with AsyncExitStack() as stack:
        learners = [await stack.enter_async_context(open_node_session(node)) for _ in range(8)]
        refusal = await send_invitation(ninth_context)
        assert (refusal["reason"], refusal["retry_after"] > 0) == ("full", True)
        assert len(node.client.sessions()) == 8
        await learners[0].send_request("close", reason="done")
        assert (await send_invitation(tenth_context))["reason"] == "full"
        assert (await send_invitation(ninth_context))["type"] == "accept"
