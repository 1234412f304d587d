"""An example of each message type, in an order that the protocol allows."""

from opl.protocol import messages as m
from opl.protocol import relay
from opl.protocol.schema import DataSchema
from opl.protocol.session import SessionRole
from opl.protocol.shards import ModelManifest, compute_digest

LEARNER = SessionRole.LEARNER
NEIGHBOUR = SessionRole.NEIGHBOUR
MODEL_PARTS = {
    "architecture": b"{}",
    "graph": b"g",
    "tokenizer": b"",
    "weights": b"w" * 99,
    "head": b"h",
}
MANIFEST = ModelManifest.from_parts(MODEL_PARTS, compute_digest)
FIRST_DIGEST, SECOND_DIGEST = MANIFEST.digests[:2]
LABEL_METRICS = m.LabelMetrics(count=10, correct=7, losses=(1.5,) * len(m.LOGIT_SCALES))
DOCUMENT = m.SignedDocument(content="{}", key="0" * 64, signature="0" * 128)

PRESENCE_MESSAGES = [
    m.HeartbeatMessage(),
    m.HelloMessage(port=4765),
    m.NodeProfile(
        name="shed",
        run="1f",
        data=DataSchema(kind="rows", shape=(1,), columns=("a",), centre=(0.5,), spread=(2.0,)),
        labels={"cat": 30},
        work=m.TrainingStatus(plan="p", steps=3, trunk="", resting=False),
    ),
    relay.AnnouncementMessage(document=DOCUMENT, first_age=9.5),
]
ENCOUNTER_MESSAGES = [
    (LEARNER, m.InvitationMessage(labels=("cat", "dog"))),
    (NEIGHBOUR, m.AcceptMessage()),
    (LEARNER, m.ManifestMessage(manifest=MANIFEST)),
    (NEIGHBOUR, m.ShardRequest(digests=(FIRST_DIGEST, SECOND_DIGEST))),
    (LEARNER, m.ShardMessage(digest=FIRST_DIGEST, payload=2)),
    (LEARNER, m.ShardMessage(digest=SECOND_DIGEST, payload=1)),
    (NEIGHBOUR, m.ShardRequest(digests=())),
    (LEARNER, m.SummaryRequest(labels=("cat",))),
    (NEIGHBOUR, m.SummaryReply(counts={"cat": 30}, payload=5000)),
    (LEARNER, m.GradientRequest(blocks=("block1",), batch=16, shares={"cat": 1.0}, payload=50)),
    (NEIGHBOUR, m.UpdateReply(loss=0.7, payload=50)),
    (LEARNER, m.TrainRequest(blocks=(), batch=32, optimiser="adam", rate=0.001, epochs=2)),
    (NEIGHBOUR, m.UpdateReply(loss=0.5, payload=50)),
    (LEARNER, m.EvaluationRequest()),
    (NEIGHBOUR, m.EvaluationReply(labels={"cat": LABEL_METRICS})),
    (LEARNER, relay.RelayRequest(trunk=FIRST_DIGEST, origin="a" * 24)),
    (NEIGHBOUR, relay.RelayReply(statement=DOCUMENT, payload=5000)),
    (LEARNER, m.ModelOfferRequest()),
    (NEIGHBOUR, m.ManifestMessage(manifest=MANIFEST)),
    (LEARNER, m.ShardRequest(digests=(SECOND_DIGEST,))),
    (NEIGHBOUR, m.ShardMessage(digest=SECOND_DIGEST, payload=1)),
    (LEARNER, m.ShardRequest(digests=())),
    (LEARNER, m.CloseMessage(reason="done")),
]
