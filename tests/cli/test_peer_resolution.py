"""How `peers block` and `peers unblock` resolve their argument to a node ID."""

import pytest

from opl.cli.commands.peers import resolve_peer_id
from opl.protocol.errors import InvalidInputError

SHED_ID = "pi" + "a" * 22
PI_ID = "en" + "b" * 22
NAMES_BY_ID = {"own": "", "enriched": "", SHED_ID: "shed", PI_ID: "pi"}


@pytest.mark.parametrize(
    ("peer", "expected_id"), [("pi", PI_ID), ("pia", SHED_ID), ("shed", SHED_ID)]
)
def test_name_takes_precedence_over_id_prefix(peer, expected_id):
    assert resolve_peer_id(peer, NAMES_BY_ID) == expected_id


def test_summary_holders_that_are_not_nodes_never_match():
    assert resolve_peer_id("en", NAMES_BY_ID) == PI_ID
    with pytest.raises(InvalidInputError, match="no peer matches"):
        resolve_peer_id("enriched", NAMES_BY_ID)


def test_ambiguous_name_is_refused_with_the_command_that_lists_ids():
    with pytest.raises(InvalidInputError, match=r"2 peers match 'pi'.*`opl-cli fleet status`"):
        resolve_peer_id("pi", {SHED_ID: "pi", PI_ID: "pi"}, "fleet status")
