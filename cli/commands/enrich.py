"""The `enrich` commands, for enrichment clients and servers."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import click

from opl.cli.options import (
    PATH_TYPE,
    get_node_client,
    get_node_directory,
    json_option,
    load_node_settings,
    node_option,
    open_node_store,
    reload_daemon,
    update_node_settings,
)
from opl.cli.output import format_label_counts, print_line, print_result, print_table
from opl.protocol.errors import InvalidInputError
from opl.protocol.text import format_list

if TYPE_CHECKING:
    from opl.daemon.api_types import Enrichment


@click.group(invoke_without_command=True)
@node_option
@json_option
@click.pass_context
def enrich(context: click.Context) -> None:
    """Add samples from a server's pool that resemble the node's newest samples.

    \b
    Examples:
      opl-cli -n ~/server enrich grant board.pem
      opl-cli -n ~/node enrich connect pool.example.org board.pem
      opl-cli -n ~/node enrich
    """
    if context.invoked_subcommand is None:
        print_result(get_node_client().enrich(), _print_enrichment)


def _print_enrichment(enrichment: "Enrichment") -> None:
    from opl.daemon.config.roles import MIN_CONTEXT_SAMPLES_PER_LABEL

    contexts = enrichment["contexts"]
    rows = (
        (
            context["number"],
            context["state"],
            f"{context['sent']} B up, {context['received']} B down" if context["sent"] else "",
            format_label_counts(context["labels"]),
        )
        for context in contexts
    )
    print_table(
        ("context>", "state", "transferred", "local samples"),
        rows,
        f"No shared label in the node's goal has {MIN_CONTEXT_SAMPLES_PER_LABEL} samples yet.",
    )
    if enrichment["lacking"]:
        print_line(f"The server's pool has no {format_list(enrichment['lacking'])}.")
    if enrichment["promoted"]:
        print_line("A new version of the model is served.")
    elif any(context["sent"] for context in contexts):
        print_line("The samples are stored, but no head that uses them has been promoted yet.")
    elif contexts:
        print_line("There was nothing new to enrich.")


@enrich.command()
@click.argument("credential_path", metavar="FILE", type=PATH_TYPE)
@node_option
@json_option
def grant(credential_path: Path) -> None:
    """On a server: write a new client's credential to FILE.

    \b
    Example:
      opl-cli -n ~/server enrich grant board.pem
    """
    from opl.daemon.config.credentials import read_member
    from opl.daemon.enrichment.credentials import issue_client_credential
    from opl.trainers.core.atomic_io import OWNER_ONLY_MODE, write_atomically

    node_directory = get_node_directory()
    if not load_node_settings().enrichment.listen:
        raise InvalidInputError(
            f"the node {node_directory.path} is not an enrichment server; "
            "set enrichment.listen first, such as to 0.0.0.0"
        )
    if credential_path.exists():
        raise InvalidInputError(f"{credential_path} exists; choose another name")
    member = read_member(node_directory)
    client_id, credential = issue_client_credential(member.tag, member.enrichment_secrets)
    write_atomically(credential_path, credential, mode=OWNER_ONLY_MODE)
    message = f"Wrote {credential_path}. To revoke it, add {client_id} to network.blocked."
    result = {"id": client_id, "path": str(credential_path.absolute())}
    print_result(result, lambda _: print_line(message))


@enrich.command()
@click.argument("address")
@click.argument("credential_path", metavar="FILE", type=PATH_TYPE)
@node_option
def connect(address: str, credential_path: Path) -> None:
    """Use the server at ADDRESS, with the credential that it granted. FILE is copied.

    \b
    Example:
      opl-cli -n ~/node enrich connect pool.example.org:4767 board.pem
    """
    from opl.daemon.config.credentials import read_member
    from opl.daemon.config.roles import ENRICHMENT_CREDENTIAL_FILENAME
    from opl.daemon.config.settings_file import build_settings
    from opl.daemon.enrichment.credentials import create_client_tls_context
    from opl.trainers.core.atomic_io import OWNER_ONLY_MODE, write_atomically

    node_directory = get_node_directory()
    changes = {"enrichment.server": address}
    server = build_settings(changes, "ADDRESS").enrichment.server
    if not server:
        raise InvalidInputError(f"ADDRESS must be the server's host or host:port, got {address!r}")
    if Path(address).is_file() and not credential_path.exists():
        raise InvalidInputError(
            f"ADDRESS {address!r} is a file; the server's address comes first, then the credential"
        )
    own_fleet = read_member(node_directory).parameters
    create_client_tls_context(credential_path, own_fleet)  # validates the file
    enrichment = load_node_settings().enrichment
    destination = enrichment.credential or node_directory.path / ENRICHMENT_CREDENTIAL_FILENAME
    write_atomically(destination, credential_path.read_bytes(), mode=OWNER_ONLY_MODE)
    update_node_settings(changes)
    print_line(f"The node uses the server {server}. `opl-cli enrich` requests samples at once.")
    if not enrichment.send_trained_trunk:
        print_line(
            "If the node's trunk is trained or adapted, "
            "also set enrichment.send_trained_trunk=true."
        )


@enrich.command()
@node_option
@json_option
def forget() -> None:
    """Delete all samples that came from a server.

    \b
    Example:
      opl-cli -n ~/node enrich forget
    """
    from opl.daemon.enrichment.context_store import ContextStore
    from opl.daemon.enrichment.spec import ENRICHMENT_HOLDER_ID

    with closing(ContextStore(get_node_directory().path)) as context_store:
        context_count = context_store.delete_draws()
    # If no server is set, the enrichment role is not running and cannot delete the summaries.
    with open_node_store() as store:
        store.delete_stale_summaries(ENRICHMENT_HOLDER_ID, "")  # no summary has that version
    reload_daemon()
    message = f"Contexts whose samples were deleted: {context_count}"
    print_result({"contexts": context_count}, lambda _: print_line(message))


COMMANDS = (enrich,)
