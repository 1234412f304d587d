"""The stored announcements of the nodes that have shared data, this node's own included."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from pydantic import TypeAdapter

from opl.daemon.storage.database import NodeDatabase
from opl.protocol.identity import MemberIdentity
from opl.protocol.messages import SignedDocument
from opl.trainers.strategies.interface import Contributor


@dataclass(frozen=True)
class ContributorRecord(Contributor):
    """A contributor, with what only the daemon needs."""

    document: SignedDocument | None = None  # the signed announcement, if the node has sent one
    last_contact_at: float | None = None  # when it was last in range, if ever
    is_own: bool = False  # announced by this node, under its present key or an earlier one
    token_generation: int | None = None  # of the token that admitted it

    @property
    def identity(self) -> MemberIdentity:
        return MemberIdentity(self.announcement.origin, self.token_generation)


class ContributorStore:
    """The table `contributors`. Methods block."""

    def __init__(self, database: NodeDatabase) -> None:
        self._database = database

    def load_records(self) -> dict[str, ContributorRecord]:
        rows = self._database.execute_query("SELECT id, record, forgotten FROM contributors")
        records = {}
        for node_id, record_json, is_forgotten in rows:
            record = self._adapter.validate_json(record_json)
            records[node_id] = replace(record, is_forgotten=bool(is_forgotten))
        return records

    def save_records(
        self,
        records: Iterable[ContributorRecord],
        deleted_ids: Iterable[str] = (),
        revived_ids: Iterable[str] = (),
    ) -> None:
        """Only `revived_ids` stop being forgotten, since a command may have just marked another."""
        with self._database.begin_transaction():
            for record in records:
                self._write_record(record)
            for node_id in deleted_ids:
                self._database.execute_query("DELETE FROM contributors WHERE id = ?", node_id)
            for node_id in revived_ids:
                self._set_forgotten(node_id, False)

    def forget_contributor(self, record: ContributorRecord) -> None:
        with self._database.begin_transaction():
            self._write_record(record)
            self._set_forgotten(record.announcement.origin, True)

    @cached_property
    def _adapter(self) -> TypeAdapter[ContributorRecord]:
        return TypeAdapter(ContributorRecord)

    def _write_record(self, record: ContributorRecord) -> None:
        self._database.execute_query(
            "INSERT INTO contributors (id, record) VALUES (?, ?) "
            "ON CONFLICT (id) DO UPDATE SET record = excluded.record",
            record.announcement.origin,
            self._adapter.dump_json(record, exclude={"is_forgotten"}).decode(),
        )

    def _set_forgotten(self, node_id: str, is_forgotten: bool) -> None:
        self._database.execute_query(
            "UPDATE contributors SET forgotten = ? WHERE id = ?", is_forgotten, node_id
        )
