"""An edge's reply to a `query` message."""

from types import SimpleNamespace

import pytest

from opl.daemon.config.roles import EdgeSettings
from opl.daemon.federation.client import UplinkState
from opl.daemon.federation.edge import EdgeAggregator
from opl.protocol.messages import EdgeGroupMembership, NodeProfile
from opl.trainers.strategies.interface import LOCAL_HOLDER_ID

EDGE_ID = "a" * 24
OTHER_EDGE_ID = "b" * 24


def create_peer(edge_id):
    group = EdgeGroupMembership(edge=edge_id)
    return SimpleNamespace(profile=NodeProfile(name="peer", run="0", group=group))


# The edge is not a holder while its own data is in a persistent backoff.
@pytest.mark.parametrize("local_holder_ids", [(LOCAL_HOLDER_ID,), ()])
async def test_query_counts_only_peers_that_joined_this_edge(local_holder_ids):
    peers = {"member": create_peer(EDGE_ID), "non-member": create_peer(OTHER_EDGE_ID)}
    holders = [SimpleNamespace(id=holder_id) for holder_id in (*local_holder_ids, *peers)]
    decision = SimpleNamespace(thermal_state="nominal", memory_budget_bytes=0)
    edge = EdgeAggregator(
        EdgeSettings(),
        learner=SimpleNamespace(id=EDGE_ID, get_holders=lambda: holders),
        peers=SimpleNamespace(peers=peers),
        resources=SimpleNamespace(decision=decision),
        uplink=UplinkState(),
        adopter=None,
    )
    assert await edge.get_query_report() == {"members": 1}
