"""The learner's side of `private` mode: no weights that depend on the node's samples are sent."""

import asyncio
from collections.abc import Container

from opl.protocol import messages
from opl.protocol.errors import InvalidInputError, SessionClosedError
from opl.protocol.messages import ComputeReply, ComputeRequest, SignedDocument
from opl.protocol.relay import RelayRequest
from opl.trainers.core.held_out_summary import MAX_HELD_OUT_LABELS, estimate_label_metrics
from opl.trainers.core.model import Model
from opl.trainers.strategies.interface import SessionLink


class PrivateLink:
    """A `SessionLink` that sends a trunk without its head, and evaluates the head itself."""

    def __init__(
        self, link: SessionLink, untrained_trunks: Container[str], evaluated_labels: Container[str]
    ) -> None:
        """`untrained_trunks` are the digests of the trunks that may be sent.

        `evaluated_labels` are those whose held-out summary the neighbour may be asked for.
        """
        self._link = link
        self._untrained_trunks = untrained_trunks
        self._evaluated_labels = evaluated_labels
        self._model: Model | None = None
        self._sent_model: Model | None = None

    async def load_model(self, model: Model) -> None:
        digest = await asyncio.to_thread(lambda: model.trunk.digest)
        if digest not in self._untrained_trunks:
            raise _create_refusal("; `opl-cli model retrain` returns to the initial trunk")
        self._model = model
        if self._sent_model is None or self._sent_model.trunk.digest != digest:
            has_head = bool(model.head.labels)
            self._sent_model = Model.with_zero_head(model.trunk) if has_head else model
            await self._link.load_model(self._sent_model)

    async def send_request(
        self, request: ComputeRequest, payload: bytes
    ) -> tuple[ComputeReply, bytes]:
        if payload or isinstance(request, messages.GradientRequest | messages.TrainRequest):
            raise _create_refusal()
        if isinstance(request, messages.EvaluationRequest):
            return messages.EvaluationReply(labels=await self._estimate_metrics()), b""
        return await self._link.send_request(request, payload)

    async def fetch_relayed_summary(self, request: RelayRequest) -> tuple[SignedDocument, bytes]:
        return await self._link.fetch_relayed_summary(request)

    async def fetch_model(self, *, initial: bool = False) -> Model:
        return await self._link.fetch_model(initial=initial)

    async def close(self, error: SessionClosedError | None) -> None:
        await self._link.close(error)

    async def _estimate_metrics(self) -> dict[str, messages.LabelMetrics]:
        assert self._model
        head, kind = self._model.head, self._model.trunk.architecture.recipe.kind
        labels = tuple(label for label in head.labels if label in self._evaluated_labels)
        metrics: dict[str, messages.LabelMetrics] = {}
        for start in range(0, len(labels), MAX_HELD_OUT_LABELS):
            request = messages.SummaryRequest(
                labels=labels[start : start + MAX_HELD_OUT_LABELS], held_out=True
            )
            reply, content = await self._link.send_request(request, b"")
            assert isinstance(reply, messages.SummaryReply)
            try:
                metrics |= await asyncio.to_thread(
                    estimate_label_metrics, head, kind, reply.counts, content
                )
            except (InvalidInputError, ValueError) as error:
                detail = f"the held-out summary was dropped: {error!s:.200}"
                raise SessionClosedError("fault", detail) from None
        return metrics


def _create_refusal(advice: str = "") -> SessionClosedError:
    return SessionClosedError(
        "unsupported", f'the learner sends no trained weights with privacy.mode="private"{advice}'
    )
