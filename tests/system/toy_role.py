"""A role that lives outside the daemon. Running this module is `opld` with the role added.

The role counts the characters of a text in the worker. Its route can also make it misbehave.
"""

import asyncio
import os
import time
from pathlib import Path

from opl.daemon.main import main
from opl.daemon.role import QueryParameter, RequestBody, Role, RoleSpec, RoleStatus, Route
from opl.daemon.worker.jobs import RoleJob
from opl.protocol.base_models import FrozenModel
from opl.trainers.core.state_key import StateKey

START_COUNT_KEY = StateKey("toy starts", int, 0)


class CharacterCount(FrozenModel):
    count: int
    worker_pid: int


class CountCharacterJob(RoleJob[CharacterCount]):
    role_name = "toy"

    character: str


def handle_job(executor, job, payload):
    yield 0.5
    (byte,) = job.character.encode()  # a bug, for any other length than one byte
    return CharacterCount(count=payload.count(byte), worker_pid=os.getpid()), b""


class ToyRole(Role):
    def __init__(self, worker, start_count):
        self.worker = worker
        self.crash_requested = asyncio.Event()
        self.has_broken_status = False
        self._start_count = start_count
        self._activity = ""

    async def run(self):
        self._activity = f"toy run {self._start_count}"
        await self.crash_requested.wait()
        raise RuntimeError("the toy broke")

    def get_status(self):
        if self.has_broken_status:
            raise KeyError("status")
        return RoleStatus(activity=self._activity)


def create_role(context):
    start_count = context.store.get_state(START_COUNT_KEY) + 1
    context.store.set_state(START_COUNT_KEY, start_count)
    return ToyRole(context.worker, start_count)


async def count_character(role, request):
    """Count a character in the body."""
    job = CountCharacterJob(character=request.query["character"])
    result, _ = await role.worker.run_job(job, await request.read())
    return result.model_dump()


async def inject_fault(role, request):
    """Make the role misbehave."""
    match request.query["kind"]:
        case "task":
            role.crash_requested.set()
        case "status":
            role.has_broken_status = True
        case "route":
            raise RuntimeError("the route broke")
        case "sleep":
            time.sleep(float(request.query["seconds"]))  # noqa: ASYNC251 - this is the fault
        case "read":
            Path(request.query["path"]).read_bytes()  # noqa: ASYNC240 - this is the fault
        case "compute":
            deadline = time.thread_time() + float(request.query["seconds"])
            while time.thread_time() < deadline:
                pass
    return "done"


TOY_SPEC = RoleSpec(
    name="toy",
    is_enabled=lambda settings: settings.name != "no toy",
    factory="tests.system.toy_role:create_role",
    job_handler="tests.system.toy_role:handle_job",
    routes=(
        Route(
            "POST",
            "/v1/toy/count",
            "count",
            count_character,
            CharacterCount,
            (QueryParameter("character", "The character to count."),),
            RequestBody("A text."),
        ),
        Route("POST", "/v1/toy/fault", "fault", inject_fault, str),
    ),
    disabled_message="the toy is put away",
)

if __name__ == "__main__":
    from tests.system import toy_role  # so that the worker can import the job's class by name

    main([toy_role.TOY_SPEC])
