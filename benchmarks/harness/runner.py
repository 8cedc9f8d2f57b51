"""Share the cores among measurements and store each outcome as it arrives."""

import queue
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import machine
from benchmarks.harness.measurement import Measurement
from benchmarks.harness.process import Failed, Unavailable, available_cores, call_in_process
from benchmarks.harness.store import Store


def run(measurements: dict[str, Measurement], store: Store, jobs: int) -> list[str]:
    """Take the measurements and return the names of those that failed."""
    setting = {"hardware": machine.hardware(), "versions": machine.versions()}
    started = time.monotonic()
    failures = []
    idle_cores = queue.SimpleQueue()
    for core in available_cores()[:jobs]:
        idle_cores.put(core)

    def record(name: str, cores: list[int]) -> None:
        start = time.monotonic()
        outcome = _take(measurements[name], cores)
        end = time.monotonic()
        store.save(name, outcome | setting | {"wall_seconds": end - start})
        remark = outcome.get("reason", "")
        print(
            f"[{end - started:4.0f} s] {name}: {outcome['status']} in {end - start:.0f} s. {remark}",
            flush=True,
        )
        if outcome["status"] == "failed":
            failures.append(name)

    def record_on_idle_core(name: str) -> None:
        core = idle_cores.get()
        try:
            record(name, [core])
        finally:
            idle_cores.put(core)

    alone = [name for name, each in measurements.items() if each.wall_clock or each.cores > 1]
    together = [name for name in measurements if name not in alone]
    together.sort(key=lambda name: -measurements[name].expected_seconds)
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(record_on_idle_core, together))
    for name in alone:
        record(name, available_cores()[: measurements[name].cores])
    return failures


def _take(measurement: Measurement, cores: list[int]) -> dict:
    if len(cores) < measurement.cores:
        return {"status": "skipped", "reason": f"it needs {measurement.cores} cores"}
    try:
        raw = call_in_process(
            measurement.target,
            measurement.arguments,
            python=measurement.python,
            cores=cores,
            expected_seconds=measurement.expected_seconds,
        )
    except Unavailable as reason:
        return {"status": "skipped", "reason": str(reason)}
    except Failed as error:
        return {"status": "failed", "reason": str(error)}
    return {"status": "done", "result": measurement.digest(raw)}
