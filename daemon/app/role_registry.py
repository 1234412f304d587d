"""The list of built-in roles. Nothing else in the core imports or names one."""

from opl.daemon.adaptation.spec import ADAPTATION_SPEC
from opl.daemon.enrichment.spec import ENRICHMENT_CLIENT_SPEC, ENRICHMENT_SERVER_SPEC
from opl.daemon.federation.spec import FEDERATION_SPEC
from opl.daemon.ingest.spec import INGEST_SPEC
from opl.daemon.outputs.spec import MQTT_PUBLISHER_SPEC, WEBHOOK_SPEC
from opl.daemon.role import RoleSpec
from opl.daemon.tree.spec import TREE_SPEC

# Update tasks run in this order. Enrichment comes first, because it may freeze the trunk.
ROLE_SPECS: tuple[RoleSpec, ...] = (
    ENRICHMENT_CLIENT_SPEC,
    ENRICHMENT_SERVER_SPEC,
    ADAPTATION_SPEC,
    FEDERATION_SPEC,
    TREE_SPEC,
    MQTT_PUBLISHER_SPEC,
    WEBHOOK_SPEC,
    INGEST_SPEC,
)
