"""Keeps the model from which learning starts fitted to the settings and to the fleet's data."""

import asyncio
import time

from opl.daemon.config.settings import Settings
from opl.daemon.learning.context import DaemonLearnerContext
from opl.daemon.monitors.dataset import DatasetMonitor
from opl.daemon.network.peer_registry import PeerRegistry
from opl.daemon.storage.node_store import InitialModel
from opl.daemon.worker.client import WorkerClient
from opl.daemon.worker.jobs import CreateModelJob
from opl.protocol.errors import OplError, format_error
from opl.protocol.relay import DataAnnouncement
from opl.protocol.schema import DataSchema
from opl.trainers.core.model import Model
from opl.trainers.models.options import ModelSettings, resolve_model_source
from opl.trainers.strategies.initial_model import (
    describe_model_inputs,
    is_worth_retraining,
    reorder_columns,
    select_model_schema,
)
from opl.trainers.strategies.interface import StoredModel
from opl.trainers.strategies.peer_group import PeerGroup

_RETRY_SECONDS = 600.0  # for a newer model that could not be made, while an older one is usable


class InitialModelProvider:
    """Creates the initial model, and replaces it when the data calls for another."""

    def __init__(
        self,
        settings: Settings,
        seed: int,
        context: DaemonLearnerContext,
        worker: WorkerClient,
        dataset_monitor: DatasetMonitor,
        peer_registry: PeerRegistry,
    ) -> None:
        self._settings = settings
        self._seed = seed
        self._context = context
        self._store = context.store
        self._worker = worker
        self._dataset_monitor = dataset_monitor
        self._peer_registry = peer_registry
        self._lock = asyncio.Lock()
        self._failed_inputs = ""
        self._retry_at = 0.0
        self._is_single_label = False

    async def get_initial_model(self) -> StoredModel | None:
        """Return None while neither this node nor a peer has data from which to take the input."""
        if model := await self._provide_model():
            self._dataset_monitor.set_model_rate(model.architecture.recipe.rate_hz)
        return model

    async def _provide_model(self) -> StoredModel | None:
        async with self._lock:
            initial = await asyncio.to_thread(self._store.get_initial_model)
            settings_key = self._settings.model.model_dump_json()
            if initial and initial.settings_key != settings_key:
                initial = None
            if (schema := self._select_schema(initial)) is None:
                return initial.stored_model if initial else None
            if initial and not self._dataset_monitor.columns:
                # This node's arrays have the model's column order, so no peer may change that.
                schema = reorder_columns(schema, initial.stored_model.architecture.recipe.columns)
            inputs = describe_model_inputs(self._settings.model, schema)
            self._is_single_label = schema.kind == "image" and await self._has_single_label()
            if self._is_single_label:
                inputs += " for one label"
            if initial is None or initial.stored_model.architecture.recipe.kind != schema.kind:
                model = await self._create_model(schema)
                return await asyncio.to_thread(
                    self._store.save_initial_model, settings_key, model, inputs
                )
            is_postponed = inputs == self._failed_inputs and time.monotonic() < self._retry_at
            if inputs == initial.inputs or is_postponed:
                return initial.stored_model
            return await self._refit_model(initial, schema, inputs)

    def _get_announcements(self) -> list[DataAnnouncement]:
        return [
            contributor.announcement
            for node_id, contributor in self._context.contributors.get_contributors().items()
            if not contributor.is_forgotten and node_id not in self._context.blocked_peer_ids
        ]

    async def _has_single_label(self) -> bool:
        """Return whether the fleet has one label of the goal, and nothing needs a classifier."""
        options = self._settings.learning
        if self._settings.has_outside_labels or options.blocks or options.strategy != "auto":
            return False
        served = await asyncio.to_thread(self._store.get_served_model)
        labels = {*self._dataset_monitor.inventory.labels, *(served.labels if served else ())}
        labels.update(*(announcement.labels for announcement in self._get_announcements()))
        return sum(map(options.is_goal_label, labels)) == 1

    def _select_schema(self, initial: InitialModel | None) -> DataSchema | None:
        """Return None if there is no data, or if the node's own is unreadable for the moment."""
        inventory = self._dataset_monitor.inventory
        if initial and inventory.problem and not inventory.version:
            return None
        announcements = self._get_announcements()
        fleet_schemas = [announcement.data for announcement in announcements if announcement.data]
        if local_schema := inventory.schema_:
            own_schemas = [local_schema] if inventory.shared else []
            return select_model_schema([local_schema], [*own_schemas, *fleet_schemas])
        kind = initial.stored_model.architecture.recipe.kind if initial else None
        candidates = [
            announcement.data
            for announcement in announcements
            if announcement.data
            and kind in (None, announcement.data.kind)
            and any(map(self._settings.learning.is_goal_label, announcement.labels))
        ]
        return select_model_schema(candidates, fleet_schemas) if candidates else None

    async def _refit_model(
        self, initial: InitialModel, schema: DataSchema, inputs: str
    ) -> StoredModel:
        current = initial.stored_model
        is_named = self._settings.model.source is not None
        # Without recorded inputs, only the columns and their scaling can be known to have changed.
        if initial.inputs or not is_named or schema.kind in ("rows", "series"):
            try:
                model = await self._create_model(schema)
            except OplError as error:
                self._failed_inputs, self._retry_at = inputs, time.monotonic() + _RETRY_SECONDS
                detail = f"cannot fit the model to the data's new form: {format_error(error)}"
                await asyncio.to_thread(self._store.record_event, "problem", detail)
                return current
            if self._should_replace(current, model):
                return await asyncio.to_thread(
                    self._store.save_initial_model, initial.settings_key, model, inputs
                )
        await asyncio.to_thread(self._store.set_initial_model_inputs, inputs)
        return current

    def _should_replace(self, current: StoredModel, model: Model) -> bool:
        """A frozen model always follows the data, but training is not discarded for a detail."""
        options, architecture = self._settings.learning, model.trunk.architecture
        if current.architecture.name != architecture.name:
            return True
        is_trainable = options.max_steps and options.get_trained_blocks(current.architecture)
        return not is_trainable or is_worth_retraining(
            current.architecture.recipe, architecture.recipe
        )

    async def _create_model(self, schema: DataSchema) -> Model:
        self._context.set_activity("preparing the model")
        job = CreateModelJob(
            model_settings=self._settings.model,
            data_schema=schema,
            seed=self._seed,
            is_single_label=self._is_single_label,
        )
        try:
            model_id, _ = await self._worker.run_job(job)
        except OplError:
            if model := await self._fetch_model_from_peer(schema):
                return model
            raise
        return await asyncio.to_thread(self._store.blob_store.read_model, model_id)

    async def _fetch_model_from_peer(self, schema: DataSchema) -> Model | None:
        """Return a hub model that a peer has, for a node that cannot reach the hub."""
        settings = self._settings.model
        if settings != ModelSettings(source=settings.source):
            return None  # the peer's recipe need not have this node's options
        name = resolve_model_source(settings.source, schema.kind)
        for holder in self._context.get_holders():
            peer = self._peer_registry.peers.get(holder.id)
            if not (peer and holder.is_available and peer.profile.initial_model == name):
                continue
            self._context.set_activity(f"receiving {name} from {holder.name}")
            async with PeerGroup(self._context) as peer_group:
                await peer_group.invite_holders([holder])
                models = await peer_group.map_members(
                    lambda member: member.link.fetch_model(initial=True)
                )
            for model in models.values():
                architecture = model.trunk.architecture
                is_usable = self._is_single_label or not architecture.cell_width
                is_expected = (architecture.name, architecture.recipe.kind) == (name, schema.kind)
                if is_usable and is_expected:
                    return Model.with_zero_head(model.trunk)
        return None
