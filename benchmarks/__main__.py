"""Measure pmc_smc beside its peers and rewrite the tables and plot of docs/performance.md."""

import argparse
import sys
from fnmatch import fnmatch

from benchmarks import sections
from benchmarks.harness import report, runner
from benchmarks.harness.process import CHECKOUT, available_cores
from benchmarks.harness.store import Store


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        action="extend",
        metavar="SECTION/NAME",
        help="take only these, such as filter, sampling/w2 or 'sampling/*/pmc_smc'; other rows are kept",
    )
    parser.add_argument("--jobs", type=int, default=1, help="measurements at once, one core each")
    parser.add_argument("--quick", action="store_true", help="tiny budgets; writes only benchmarks/out/quick")
    parser.add_argument("--list", action="store_true", help="print the names and stop")
    parser.add_argument("--report", action="store_true", help="measure nothing; write from stored results")
    arguments = parser.parse_args()
    if not 1 <= arguments.jobs <= len(available_cores()):
        parser.error(f"--jobs must be from 1 to {len(available_cores())}, the number of cores.")
    return arguments


def matches(name: str, pattern: str) -> bool:
    return fnmatch(name, pattern) or fnmatch(name, f"{pattern.rstrip('/')}/*")


def main() -> int:
    arguments = parse_arguments()
    modules = sections.discover()
    known = {
        f"{section}/{measurement.name}": measurement
        for section, module in modules.items()
        for measurement in module.measurements(arguments.quick)
    }
    patterns = arguments.only or ["*"]
    for pattern in patterns:
        if not any(matches(name, pattern) for name in known):
            sys.exit(f"No measurement matches {pattern!r}. See them all with --list.")
    chosen = {name: known[name] for name in known if any(matches(name, pattern) for pattern in patterns)}
    if arguments.list:
        print("\n".join(chosen))
        return 0

    out = CHECKOUT / "benchmarks" / "out"
    store = Store(out / "quick" if arguments.quick else out)
    failures = [] if arguments.report else runner.run(chosen, store, arguments.jobs)
    page = report.write(modules, store.load(known), store.folder if arguments.quick else CHECKOUT / "docs")
    print(f"Wrote {page.relative_to(CHECKOUT)}")
    if failures:
        print("Failed:", *failures, file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
