"""Simulating a group of learners in one event loop. Every other node only answers them."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opl.daemon.runtime.concurrency import cancel_tasks
from opl.lab.scenario import Scenario
from opl.lab.sim.backend import SimulatedNode, SimulationBackend
from opl.lab.sim.learner import LearnerOutcome, SimulatedLearner
from opl.lab.sim.link import SimulatedBoard
from opl.lab.sim.virtual_time import run_in_virtual_time
from opl.protocol.errors import InvalidInputError
from opl.protocol.schema import DataSchema
from opl.trainers.core.model import Array
from opl.trainers.models.options import BUILTIN_MODELS
from opl.trainers.strategies.initial_model import select_model_schema

_POLL_INTERVAL_SECONDS = 1.0


@dataclass(frozen=True)
class SimulationJob:
    """All that a process needs to simulate `learners`."""

    learners: Sequence[SimulatedNode]
    neighbours: Sequence[SimulatedNode]
    contacts: Array  # those that involve a learner
    fleet_schemas: Sequence[DataSchema]
    latency_seconds: float
    timeout_seconds: float  # for learning after the last start or end of a contact
    seed: int

    @classmethod
    def from_scenario(
        cls,
        learners: Sequence[SimulatedNode],
        nodes: Sequence[SimulatedNode],
        contacts: Array,
        scenario: Scenario,
    ) -> "SimulationJob":
        """Select the part of all `nodes` and `contacts` that concerns `learners`."""
        schemas = [node.inventory.schema_ for node in nodes if node.inventory.schema_]
        if not schemas:
            raise InvalidInputError(
                f"none of the {len(nodes)} nodes holds any data; "
                "give some nodes labels or random_labels"
            )
        learner_indices = [node.index for node in learners]
        contacts = contacts[
            np.isin(contacts["a"], learner_indices) | np.isin(contacts["b"], learner_indices)
        ]
        neighbour_indices = np.setdiff1d([contacts["a"], contacts["b"]], learner_indices)
        return cls(
            learners=learners,
            neighbours=[nodes[index] for index in neighbour_indices],
            contacts=contacts,
            fleet_schemas=list(dict.fromkeys(schemas)),
            latency_seconds=scenario.sim.latency,
            timeout_seconds=scenario.timeout,
            seed=scenario.seed,
        )


def run_simulation_job(backend: SimulationBackend, job: SimulationJob) -> list[LearnerOutcome]:
    """Return the outcome of each of the job's learners, in order."""
    return run_in_virtual_time(_SimulationJobRunner(backend, job).run())


class _SimulationJobRunner:
    def __init__(self, backend: SimulationBackend, job: SimulationJob) -> None:
        self._backend = backend
        self._job = job
        self._boards = {
            node.index: SimulatedBoard(node) for node in (*job.learners, *job.neighbours)
        }
        self._learners: dict[int, SimulatedLearner] = {}

    async def run(self) -> list[LearnerOutcome]:
        self._learners = {node.index: self._create_learner(node) for node in self._job.learners}
        main_task = asyncio.create_task(self._run_schedule())
        learner_tasks = [asyncio.create_task(learner.run()) for learner in self._learners.values()]
        tasks = [main_task, *learner_tasks]
        try:
            done_tasks, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done_tasks:
                task.result()  # a learner's task ends only by raising
            return main_task.result()
        finally:
            await cancel_tasks(tasks)

    def _create_learner(self, node: SimulatedNode) -> SimulatedLearner:
        model_settings = node.settings.model
        fleet_schemas = self._job.fleet_schemas
        own_schema = node.inventory.schema_
        schema = select_model_schema([own_schema] if own_schema else fleet_schemas, fleet_schemas)
        initial_model = self._backend.get_initial_model(model_settings, schema)
        is_builtin = initial_model.trunk.architecture.name in BUILTIN_MODELS
        for board in self._boards.values():
            # Any node can build an untrained trunk, and has a hub's trunk if it learns with it.
            settings = board.node.settings
            if is_builtin or (settings.model == model_settings and settings.learning.enabled):
                board.missing_trunk_bytes[initial_model.trunk.digest] = 0
        return SimulatedLearner(
            self._backend,
            self._boards[node.index],
            self._boards,
            initial_model,
            self._job.latency_seconds,
            self._job.seed,
            on_status_change=self._notify_peers,
        )

    async def _run_schedule(self) -> list[LearnerOutcome]:
        """Replay the contacts, then wait until all learners are settled or the timeout expires."""
        await self._replay_contacts()
        get_time = asyncio.get_running_loop().time
        deadline = get_time() + self._job.timeout_seconds
        learners = self._learners.values()
        while True:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            if get_time() >= deadline or all(learner.scheduler.is_settled for learner in learners):
                return [learner.get_outcome() for learner in learners]

    async def _replay_contacts(self) -> None:
        get_time = asyncio.get_running_loop().time
        start_events = self._job.contacts.tolist()
        end_events = [(end, end, a, b) for _, end, a, b in start_events if end < math.inf]
        for event_time, end_time, a, b in sorted(start_events + end_events):
            if event_time > get_time():
                await asyncio.sleep(event_time - get_time())
            for node_index, peer_index in ((a, b), (b, a)):
                learner = self._learners.get(node_index)
                if learner is None:
                    continue
                if event_time < end_time:
                    learner.begin_contact(peer_index, end_time)
                    self._spread_announcements(self._boards[peer_index], learner)
                else:
                    learner.end_contact(peer_index)

    def _spread_announcements(self, sender: SimulatedBoard, receiver: SimulatedLearner) -> None:
        transfers = [(sender, receiver)]
        while transfers:
            board, learner = transfers.pop()
            if learner.receive_announcements(board):
                learner.changed.notify_all()
                peers = filter(None, map(self._learners.get, learner.contact_end_times))
                transfers += [(learner.board, peer) for peer in peers]

    def _notify_peers(self, learner: SimulatedLearner) -> None:
        for peer_index in learner.contact_end_times:
            if peer := self._learners.get(peer_index):
                peer.changed.notify_all()
