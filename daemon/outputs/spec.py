"""The static descriptions of the output roles."""

from opl.daemon.role import RoleSpec

MQTT_PUBLISHER_SPEC = RoleSpec(
    name="publisher",
    is_enabled=lambda settings: bool(settings.mqtt.url),
    factory="opl.daemon.outputs.mqtt_publisher:create_role",
)
WEBHOOK_SPEC = RoleSpec(
    name="webhook",
    is_enabled=lambda settings: settings.webhook.enabled,
    factory="opl.daemon.outputs.webhook:create_role",
)
