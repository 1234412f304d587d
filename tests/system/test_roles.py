"""The role interface, through a toy role that the daemon's source does not know."""

import pytest

from tests.system.driver import (
    get_event_details,
    get_worker_processes,
    request_api,
    run_cli,
    wait_until,
    wait_until_settled,
)


@pytest.fixture
def node(toy_node):
    toy_node.start()
    wait_until_settled(toy_node)
    return toy_node


def pop_log(node):
    """Return the daemon's log and empty it, so that its expected tracebacks fail no test."""
    log = node.log_path.read_text()
    node.log_path.write_text("")
    return log


def test_role_runs_a_task_a_worker_job_and_a_route(node):
    assert node.get_status()["activity"].endswith("; toy run 1")

    status, result = request_api(node, "POST", "/v1/toy/count?character=s", b"mississippi")
    (worker,) = get_worker_processes(node)
    assert (status, result) == (200, {"count": 4, "worker_pid": worker.pid})

    status, result = request_api(node, "POST", "/v1/toy/count")
    assert (status, result["error"]) == (400, "/v1/toy/count needs the query parameter `character`")

    _, document = request_api(node, "GET", "/v1/openapi.json")
    assert document["paths"]["/v1/toy/count"]["post"]["summary"] == "Count a character in the body."
    assert "worker_pid" in document["components"]["schemas"]["CharacterCount"]["required"]

    run_cli("-n", node.directory.path, "set", "name=no toy")
    assert "toy run" not in node.get_status()["activity"]
    response = request_api(node, "POST", "/v1/toy/count?character=s")
    assert response == (400, {"error": "the toy is put away"})


def test_internal_errors_are_answered_with_status_500(node):
    status, result = request_api(node, "POST", "/v1/toy/count?character=ss", b"mississippi")
    assert status == 500
    assert "internal error in CountCharacterJob: ValueError" in result["error"]

    status, result = request_api(node, "POST", "/v1/toy/fault?kind=route")
    assert status == 500
    assert "the route broke" in result["error"]

    assert pop_log(node).count("Traceback") == 2
    assert request_api(node, "POST", "/v1/toy/count?character=m", b"mm")[1]["count"] == 2


@pytest.mark.parametrize(("kind", "cause"), [("task", "the toy broke"), ("status", "KeyError")])
def test_failed_role_is_reported_and_restarted(node, kind, cause):
    pid = node.get_status()["pid"]
    request_api(node, "POST", f"/v1/toy/fault?kind={kind}")

    (notice,) = wait_until(lambda: node.get_status()["notices"])
    assert notice.startswith("the toy role failed")
    assert cause in notice
    wait_until(lambda: "toy run 2" in node.get_status()["activity"])
    wait_until(lambda: not node.get_status()["notices"])
    assert node.get_status()["pid"] == pid
    assert get_event_details(node, "problem") == [notice]
    assert pop_log(node).count("Traceback") == 1


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("kind=sleep&seconds=0.01", "time.sleep blocked"),
        ("kind=compute&seconds=1.1", "CPU seconds"),
    ],
)
def test_blocking_the_event_loop_is_detected(node, blocking_report_path, query, expected):
    request_api(node, "POST", f"/v1/toy/fault?{query}")
    node.get_status()  # a callback is reported after its response has been sent
    assert expected in blocking_report_path.read_text()
    blocking_report_path.write_text("")


def test_wait_until_reports_the_last_values():
    def get_labels():
        return {"coat"}

    with pytest.raises(AssertionError, match=r"was False\nget_labels returned \{'coat'\}"):
        wait_until(lambda: len(get_labels()) == 2, timeout=0.01)
