"""The static description of the ingest role."""

from opl.daemon.role import RoleSpec

INGEST_SPEC = RoleSpec(
    name="ingest",
    is_enabled=lambda settings: bool(settings.sources),
    factory="opl.daemon.ingest.role:create_role",
)
