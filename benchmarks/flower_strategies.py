"""Runs each of Flower's built-in strategies on a real SuperLink, with three nodes and a tiny model.

It fails if a strategy neither works nor is declined, or if an update exceeds `clipping_norm`.
"""

import argparse
import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness import create_fleet, run_cli_json
from opl.lab.partitioning import DatasetPartitioner
from opl.lab.scenario import DEMO_SCENARIO_PATH
from opl.lab.superlink import SuperLinkProcess
from opl.protocol.identity import FleetIdentity

LABELS = ("t-shirt", "trouser", "coat")
IMAGE_SIZE = 16
NODE_COUNT = 3  # the fewest that Bulyan accepts


def run_cases(
    superlink: SuperLinkProcess,
    app_directory: Path,
    node_count: int,
    round_count: int,
    case_names: Sequence[str] = (),
) -> dict[str, Any]:
    """Replace the server of the generated app, run it, and return the result of each case."""
    server_path = Path(__file__).with_name("flower_strategies_server.py")
    shutil.copy(server_path, app_directory / "federation/server.py")
    plan = {"rounds": round_count, "cases": case_names}
    (app_directory / "federation/plan.json").write_text(json.dumps(plan))
    output_path = app_directory.with_name("results.json")
    run_config = {"min-nodes": node_count, "out": str(output_path)}
    log_lines = list(superlink.run_app(app_directory, run_config))
    if not output_path.exists():
        raise RuntimeError("the run failed:\n" + "\n".join(log_lines[-40:]))
    return json.loads(output_path.read_text())


def summarise_case(result: dict[str, Any], expected_reply_count: int) -> tuple[bool, str]:
    """Return whether the case passed, and its outcome."""
    replies = result["replies"]
    reasons = [reply["error"].partition(" declines: ")[2] for reply in replies if "error" in reply]
    if reasons:
        is_valid = len(reasons) == len(replies) and all(reasons) and "internal" not in reasons[0]
        return is_valid, f"declined: {reasons[0]}"
    outcome = f"works; largest update {max(reply['norm'] for reply in replies):.3g}"
    is_valid = len(replies) == expected_reply_count and 0 < result["model_change"] < float("inf")
    if clipped := [reply for reply in replies if reply["clipping_norm"]]:
        max_ratio = max(reply["norm"] / reply["clipping_norm"] for reply in clipped)
        bit_count = sum(reply["norm_bit"] for reply in clipped)
        outcome += f", {max_ratio:.4f} of clipping_norm; norm_bit in {bit_count} of {len(clipped)}"
        is_valid = is_valid and max_ratio <= 1
    return is_valid, outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    round_count = parser.parse_args().rounds
    with create_fleet() as daemons, SuperLinkProcess(daemons.root / "server") as superlink:
        partitioner = DatasetPartitioner(DEMO_SCENARIO_PATH.with_name("train.npz"), seed=0)
        for index in range(NODE_COUNT):
            partition = partitioner.allocate_partition(LABELS, 20)
            data_path = partitioner.write_partitions([partition], daemons.root / f"data{index}")
            settings = {
                "data.path": str(data_path),
                "model.source": "cnn",
                "model.size": IMAGE_SIZE,
                "learning.enabled": False,
                **superlink.node_settings,
            }
            daemons.add_node(settings, FleetIdentity.generate_random()).start()
        app_directory = daemons.root / "app"
        options = (f"--data={data_path}", "--model=cnn", f"--set=model.size={IMAGE_SIZE}")
        run_cli_json("flower", "app", app_directory, *options)
        results = run_cases(superlink, app_directory, NODE_COUNT, round_count)
    failed_names = []
    for name, result in results.items():
        is_valid, outcome = summarise_case(result, NODE_COUNT * round_count)
        print(f"{name}: {outcome}")
        if not is_valid:
            failed_names.append(name)
    sys.exit(f"failed: {', '.join(failed_names)}" if failed_names else 0)


if __name__ == "__main__":
    main()
