"""Measures every command, route, client call and page on small and large inputs, as a table.

python -m benchmarks.interfaces [--only PATTERN] [--size {small,large}]
"""

import argparse
from collections.abc import Iterable, Sequence
from contextlib import closing

from benchmarks import harness
from benchmarks.interfaces.inputs import LARGE_WORKLOAD, SMALL_WORKLOAD, WorkloadSize
from benchmarks.interfaces.meter import OperationCost, OperationMeter
from benchmarks.interfaces.workload import InterfaceWorkload

SIZES = {size.name: size for size in (SMALL_WORKLOAD, LARGE_WORKLOAD)}


def measure_workload(size: WorkloadSize, row_pattern: str) -> dict[str, OperationCost]:
    with harness.create_fleet() as daemons, closing(OperationMeter(daemons, row_pattern)) as meter:
        InterfaceWorkload(size, daemons, meter).run()
    return meter.costs


def format_cell(values: Iterable[float]) -> str:
    """Join one value for each workload size. Values below 10 get one decimal place."""
    return " / ".join(f"{value:,.1f}" if 0 < value < 10 else f"{value:,.0f}" for value in values)


def format_row(name: str, costs: Sequence[OperationCost]) -> str:
    cells = [
        name,
        format_cell(1000 * cost.wall_seconds for cost in costs),
        format_cell(1000 * cost.cpu_seconds for cost in costs),
        format_cell(cost.peak_memory_bytes / 1e6 for cost in costs),
        format_cell(1000 * cost.max_stall_seconds for cost in costs),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", default="", help="skip the rows that this regular expression does not match"
    )
    parser.add_argument("--size", choices=SIZES)
    arguments = parser.parse_args()
    sizes = [SIZES[arguments.size]] if arguments.size else SIZES.values()
    costs_by_size = [measure_workload(size, arguments.only) for size in sizes]
    print("| Operation | Wall, ms | CPU, ms | Memory, MB | Stall, ms |\n|---|---|---|---|---|")
    for name in costs_by_size[0]:
        print(format_row(name, [costs[name] for costs in costs_by_size]))


if __name__ == "__main__":
    main()
