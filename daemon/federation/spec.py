"""The static description of the federation role."""

from opl.daemon.role import RoleSpec

FEDERATION_SPEC = RoleSpec(
    name="federation",
    is_enabled=lambda settings: bool(settings.federation.superlink or settings.edge.join),
    factory="opl.daemon.federation.role:create_role",
)
