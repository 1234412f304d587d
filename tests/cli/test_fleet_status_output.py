"""The text that `fleet status` prints for given reports."""

from click.testing import CliRunner

from opl.cli.commands import fleet_status
from opl.daemon.api_types import FleetNodeReport


def build_report(name, node_id):
    fields = {"name": name, "id": node_id, "in_range": True, "labels": {}, "label_count": 0}
    return dict.fromkeys(FleetNodeReport.__annotations__) | fields | {"notices": ["too hot"]}


def test_notice_has_the_id_if_its_node_shares_a_name(monkeypatch):
    reports = [build_report(name, letter * 24) for letter, name in zip("abc", "xxy", strict=True)]
    monkeypatch.setattr(fleet_status, "get_fleet_status", lambda: reports)
    output = CliRunner().invoke(fleet_status.show_fleet_status, catch_exceptions=False).output
    assert output.endswith("x (aaaaaaaa): too hot\nx (bbbbbbbb): too hot\ny: too hot\n")
