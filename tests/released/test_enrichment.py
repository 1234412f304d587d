"""The release's enrichment client and server keep their contexts and credential."""

import shutil

from tests.released.comparison import assert_compatible
from tests.released.harness import wait_until


def omit_traffic(context):
    return {key: value for key, value in context.items() if key not in ("sent", "received")}


def test_stored_contexts_are_listed_and_a_new_one_is_added(workspace, recorded):
    address = workspace.reserve_address()
    server, client = map(workspace.open_node, ("enrichment_server", "enrichment_client"))
    server.edit_settings({"enrichment.listen": address})
    client.edit_settings({"enrichment.server": address, "enrichment.quiet_seconds": 0})
    server.start().wait_until_settled()
    client.start().wait_until_settled()

    # The upgraded index gives the pool a new version, so the server builds its directory once more.
    contexts = [omit_traffic(context) for context in client.run_cli_json("enrich")["contexts"]]
    released_contexts = list(map(omit_traffic, recorded["enrichment"]["contexts"]))
    assert_compatible(released_contexts, contexts)

    root = workspace.root
    shutil.copytree(root / "client_new_data", root / "client_data", dirs_exist_ok=True)
    wait_until(
        client.get_status,
        lambda status: status["settled"] and status["data"]["labels"] == {"red": 12, "green": 12},
    )
    *stored, new = client.client.enrich()["contexts"]
    assert_compatible(released_contexts, list(map(omit_traffic, stored)))
    assert (new["number"], new["labels"]) == (3, {"red": 3, "green": 3})
    assert new["state"] == "enriched" and new["received"] > 0
    assert [event["event"] for event in server.get_history()].count("directory") == 2
