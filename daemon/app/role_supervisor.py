"""Runs one role, and replaces its instance with backoff whenever it fails."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, TypeVar

from opl.daemon.learning.responder import SessionHandler
from opl.daemon.role import Role, RoleContext, RoleSpec, RoleStatus
from opl.daemon.runtime.backoff import Backoff, retry_with_backoff
from opl.daemon.runtime.concurrency import run_concurrently, wait_up_to
from opl.daemon.storage.database import DatabaseDamagedError
from opl.protocol.errors import OplError, UnavailableError, format_error

if TYPE_CHECKING:
    from opl.trainers.strategies.auto import UpdateTask
    from opl.trainers.strategies.promotion import ModelPromoter

_logger = logging.getLogger("opl")

_ResultT = TypeVar("_ResultT")

_INITIAL_RESTART_SECONDS = 1.0
_MAX_RESTART_SECONDS = 60.0
_STABLE_SECONDS = 5.0  # of running, after which the previous failure is no longer reported


class RoleSupervisor:
    """The node's handle on one enabled role. While the role is down, it contributes nothing.

    This is also the `UpdateTask` that runs the role's own.
    """

    def __init__(self, spec: RoleSpec, context: RoleContext) -> None:
        self.spec = spec
        self._context = context
        self._role: Role | None = None
        self.error_message = ""  # of the latest failure, until a new instance has run for a while
        self._first_attempt_done = asyncio.Event()
        self._callback_error: Exception | None = None
        self._callback_failed = asyncio.Event()

    async def run(self) -> None:
        backoff = Backoff(_INITIAL_RESTART_SECONDS, _MAX_RESTART_SECONDS)
        try:
            await retry_with_backoff(self._run_instance, backoff, self._report_failure)
        finally:
            self.mark_stopped()

    def mark_stopped(self) -> None:
        """End each wait for the first instance, since none will be created."""
        self._first_attempt_done.set()

    async def wait_until_started(self) -> None:
        """Return once the first instance exists or has failed."""
        await self._first_attempt_done.wait()

    async def get_role(self) -> Role | None:
        """Return the running instance, or None if the node has stopped.

        Raise `UnavailableError` while the role waits for a restart.
        """
        await self.wait_until_started()
        if self._role is None and self.error_message:
            raise UnavailableError(self.error_message)
        return self._role

    def get_status(self) -> RoleStatus:
        default = RoleStatus(is_starting=not self.error_message)
        status = self._call_role(lambda role: role.get_status(), default)
        return replace(status, notice=self.error_message or status.notice)

    def get_profile_fields(self) -> Mapping[str, object]:
        return self._call_role(lambda role: role.get_profile_fields(), {})

    def get_session_handlers(self) -> Sequence[SessionHandler]:
        return self._call_role(lambda role: role.get_session_handlers(), ())

    async def run_if_due(self, promoter: "ModelPromoter") -> bool:
        """Run the role's update tasks until one has done something."""
        tasks: Sequence[UpdateTask] = self._call_role(lambda role: role.get_update_tasks(), ())
        for task in tasks:
            try:
                if await task.run_if_due(promoter):
                    return True
            except (OplError, OSError):
                raise  # the learner's loop reports these, and recovers from damage
            except Exception as error:
                self._fail_instance(error)
                return True
        return False

    async def _run_instance(self) -> None:
        self._callback_error = None
        self._callback_failed.clear()
        role = await asyncio.to_thread(self._create_role)
        self._set_role(role)
        self._first_attempt_done.set()
        try:
            await run_concurrently(role.run(), self._raise_callback_error())
        finally:
            self._set_role(None)

    def _create_role(self) -> Role:
        create_role: Callable[[RoleContext], Role] = resolve_name(self.spec.factory)
        return create_role(self._context)

    async def _raise_callback_error(self) -> None:
        await wait_up_to(self._callback_failed.wait(), _STABLE_SECONDS)
        if not self._callback_failed.is_set():
            self.error_message = ""
            await self._callback_failed.wait()
        assert self._callback_error
        raise self._callback_error

    def _call_role(self, call: Callable[[Role], _ResultT], default: _ResultT) -> _ResultT:
        if self._role is None:
            return default
        try:
            return call(self._role)
        except Exception as error:
            self._fail_instance(error)
            return default

    def _fail_instance(self, error: Exception) -> None:
        self._role = None
        self._callback_error = error
        self._callback_failed.set()

    def _set_role(self, role: Role | None) -> None:
        self._role = role
        self._context.notify_profile_changed()
        self._context.learner.request_iteration()

    async def _report_failure(self, error: Exception) -> None:
        if isinstance(error, DatabaseDamagedError):
            raise error
        is_expected = isinstance(error, OplError | OSError)
        cause = format_error(error) if is_expected else f"{error!r:.300}"
        message = f"the {self.spec.name} role failed and will be restarted: {cause}"
        is_repeat = message == self.error_message
        self.error_message = message
        self._first_attempt_done.set()
        if not is_repeat:
            if not is_expected:
                _logger.error("the %s role failed", self.spec.name, exc_info=error)
            await asyncio.to_thread(self._context.store.record_event, "problem", message)
