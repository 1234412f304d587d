"""The Compose lab's profiles, each of which sets up one role.

Run as a script, this module is the entry point of the `flower` profile's container.
"""

import shutil
import signal
import sys
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from opl.daemon.config.credentials import derive_enrichment_secrets
from opl.daemon.config.roles import (
    DEFAULT_ENRICHMENT_PORT,
    DEFAULT_SUPERLINK_PORT,
    ENRICHMENT_CREDENTIAL_FILENAME,
)
from opl.daemon.enrichment.credentials import issue_client_credential
from opl.daemon.federation.certificates import (
    CA_CERTIFICATE_FILENAME,
    SUPERLINK_KEY_FILENAME,
    write_certificates,
)
from opl.lab.compose.builder import copy_partition
from opl.lab.compose.services import (
    CONTAINER_BOARDS,
    SERVICE_MOUNT_POINT,
    SHARED_DIRECTORY_NAME,
    SHARED_MOUNT_POINT,
    VOLUME_MOUNT_POINT,
    ProfileService,
)
from opl.lab.partitioning import PartitionedScenario
from opl.lab.superlink import SuperLinkProcess
from opl.protocol.errors import InvalidInputError
from opl.protocol.identity import FleetIdentity
from opl.protocol.limits import MIN_SHARED_SAMPLES

_KEY_POLL_SECONDS = 1.0
_ENRICHMENT_SERVER_ARGUMENTS = (
    "--set learning.enabled=false --set network.mdns=false --set enrichment.listen=0.0.0.0"
)


def prepare_enrichment_profile(
    service_directory: Path, partitioned_scenario: PartitionedScenario
) -> ProfileService:
    """Prepare an enrichment server whose pool is the samples that no node holds."""
    partitioner = partitioned_scenario.partitioner
    partitions = [
        partitioner.allocate_partition([label], sample_count)
        for label, sample_count in partitioner.remaining_counts.items()
        if sample_count >= MIN_SHARED_SAMPLES
    ]
    if not partitions:
        raise InvalidInputError(
            f"no label has {MIN_SHARED_SAMPLES} samples left for the enrichment server's pool; "
            "give the nodes fewer samples"
        )
    with TemporaryDirectory() as temporary_directory:
        pool_path = partitioner.write_partitions(partitions, Path(temporary_directory) / "pool")
        copy_partition(pool_path, service_directory / pool_path.name)
    server_fleet = FleetIdentity.generate_random()
    (service_directory / "token").write_text(server_fleet.token)
    secrets = derive_enrichment_secrets(server_fleet)
    _, credential = issue_client_credential(server_fleet.tag, secrets)
    shared_directory = service_directory.with_name(SHARED_DIRECTORY_NAME)
    (shared_directory / ENRICHMENT_CREDENTIAL_FILENAME).write_bytes(credential)
    start_script = (
        f'OPL_JOIN="$(cat {SERVICE_MOUNT_POINT}/token)" exec python3 -m opl.daemon.container '
        f"--data {SERVICE_MOUNT_POINT / pool_path.name} {_ENRICHMENT_SERVER_ARGUMENTS}"
    )
    return ProfileService(
        entrypoint=["sh", "-c", start_script],
        health_command=_build_port_check_command(DEFAULT_ENRICHMENT_PORT),
        node_settings={
            "enrichment.server": service_directory.name,
            "enrichment.credential": str(SHARED_MOUNT_POINT / ENRICHMENT_CREDENTIAL_FILENAME),
            # A lab's nodes train their trunks, and have the same owner as its server.
            "enrichment.send_trained_trunk": True,
        },
    )


def prepare_tree_profile(
    service_directory: Path, partitioned_scenario: PartitionedScenario
) -> ProfileService:
    """Enable the tree role on every node, and make every node the slowest board."""
    return ProfileService(
        entrypoint=[],
        health_command=[],
        node_settings={"tree.serve": True, "tree.send": True},
        node_board=min(CONTAINER_BOARDS, key=lambda board: board.cores),
    )


def prepare_flower_profile(
    service_directory: Path, partitioned_scenario: PartitionedScenario
) -> ProfileService:
    """Prepare a SuperLink that runs the generated Flower app at each start."""
    from opl.daemon.federation.app_template import write_flower_app
    from opl.daemon.scanning import scanned

    nodes = partitioned_scenario.nodes
    holders = [node for node in nodes if node.partition]
    if not holders:
        raise InvalidInputError(
            f"the flower profile needs data, and none of the {len(nodes)} nodes holds any; "
            "give some nodes labels or random_labels"
        )
    settings = holders[0].settings
    with closing(scanned(settings.data, partitioned_scenario.root / "flower.index")) as catalog:
        schema = catalog.inventory().schema_
    assert schema
    labels = tuple(sorted({label for node in holders for label in node.partition}))
    write_flower_app(service_directory / "app", settings, schema, labels)
    write_certificates(service_directory, [service_directory.name])
    # The container's user must read the key. The lab's directory keeps it private on the host.
    (service_directory / SUPERLINK_KEY_FILENAME).chmod(0o644)
    shared_directory = service_directory.with_name(SHARED_DIRECTORY_NAME)
    shutil.copy(service_directory / CA_CERTIFICATE_FILENAME, shared_directory)
    client_count = sum(node.setting_overrides.get("federation.superlink") != "" for node in nodes)
    return ProfileService(
        entrypoint=["python3", "-m", __name__, str(client_count)],
        health_command=_build_port_check_command(DEFAULT_SUPERLINK_PORT),
        node_settings={
            "federation.superlink": service_directory.name,
            "federation.certificate": str(SHARED_MOUNT_POINT / CA_CERTIFICATE_FILENAME),
        },
    )


def _build_port_check_command(port: int) -> list[str]:
    return ["python3", "-c", f"import socket; socket.create_connection(('127.0.0.1', {port}))"]


def run_superlink_service(client_count: int) -> None:
    """Register `client_count` keys, run the app once those clients connect, and serve on.

    Flower's control calls need no login, so only the nodes' calls are reachable from outside.
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    superlink = SuperLinkProcess(VOLUME_MOUNT_POINT, SERVICE_MOUNT_POINT)
    try:
        superlink.start("--enable-supernode-auth")
        while len(key_paths := list(SERVICE_MOUNT_POINT.glob("*.pub"))) < client_count:
            time.sleep(_KEY_POLL_SECONDS)  # `compose up` writes them once the nodes have started
        for key_path in key_paths:
            print(*superlink.run_flwr_command("supernode", "register", str(key_path)), sep="\n")
        superlink.start_fleet_proxy("0.0.0.0", DEFAULT_SUPERLINK_PORT)
        for line in superlink.run_app(SERVICE_MOUNT_POINT / "app", {"min-nodes": client_count}):
            print(line, flush=True)
        signal.pause()
    finally:
        superlink.kill()


if __name__ == "__main__":
    run_superlink_service(int(sys.argv[1]))
