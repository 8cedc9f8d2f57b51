"""The cache of compiled models is shared safely, is optional, and is never stale."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pmc_smc.machine import cache
from pmc_smc.machine.jit import kernel, source_stamp
from pmc_smc.machine.simd import routine
from pmc_smc.symbolic.expr import Source, exp, leaf
from tests.machine.lanes import in_lanes

SCRIPT = """
import sys
from pmc_smc.symbolic.expr import Source, exp, leaf
from tests.machine.lanes import in_lanes
print("ready", flush=True)
sys.stdin.readline()
for slope in range(2, 22):
    assert abs(in_lanes([slope * exp(leaf(Source.STATE, 0))], [0.0]).item() - slope) < 1e-12
"""


def run_together(cache, count):
    options = {"env": os.environ | {"PMC_SMC_CACHE_DIR": str(cache)}, "cwd": Path(__file__).parents[2]}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", SCRIPT], **options, **pipes) for _ in range(count)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    for process in processes:
        with process:
            assert process.wait() == 0


def test_two_processes_fill_one_cache_and_a_third_reads_it_past_a_damaged_file(tmp_path):
    run_together(tmp_path, 2)
    damaged, *others = files = sorted((tmp_path / "models").iterdir())
    assert len(files) == 20
    damaged.write_bytes(damaged.read_bytes()[:100])
    written = [file.stat().st_mtime_ns for file in others]
    run_together(tmp_path, 1)
    assert [file.stat().st_mtime_ns for file in others] == written
    assert damaged.stat().st_size > 100


def test_a_cache_folder_that_cannot_be_made_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    run_together(tmp_path / "file" / "cache", 1)


def test_a_model_that_differs_in_the_last_place_gets_its_own_code():
    for constant in (0.1, np.nextafter(0.1, 1)):
        assert in_lanes([constant * leaf(Source.STATE, 0)], [1.0]).item() == constant


def test_a_change_to_the_library_compiles_again(tmp_path, monkeypatch):
    monkeypatch.setenv("PMC_SMC_CACHE_DIR", str(tmp_path))
    for version in ("1", "2"):
        (module := tmp_path / f"{version}.py").write_text(f"VERSION = {version}")
        monkeypatch.setattr(routine, "source_stamp", lambda _, module=module: source_stamp(module))
        in_lanes([exp(leaf(Source.STATE, 0))], [1.0])
    assert len(list((tmp_path / "models").iterdir())) == 2


def doubled(x):
    return 2 * x


def compiles_again():
    function = kernel(doubled)
    assert function(21) == 42
    return not function.stats.cache_hits


def zero_a_block(path, _):
    content = path.read_bytes()
    middle = len(content) // 2
    path.write_bytes(content[:middle] + bytes(512) + content[middle + 512 :])


def give_away(path, monkeypatch):
    """As if another user had written this user's entry, checksum and all."""
    monkeypatch.setattr(cache, "_path", lambda *_: path)
    monkeypatch.setattr(cache, "_USER", os.geteuid() + 1)


@pytest.mark.parametrize(
    "spoil",
    [zero_a_block, give_away, lambda path, _: path.write_bytes(b""), lambda path, _: path.chmod(0o666)],
)
def test_an_entry_that_is_damaged_or_open_to_others_is_compiled_again(tmp_path, monkeypatch, spoil):
    monkeypatch.setenv("PMC_SMC_CACHE_DIR", str(tmp_path))
    assert compiles_again() and not compiles_again()
    (entry,) = (tmp_path / "kernels").iterdir()
    spoil(entry, monkeypatch)
    assert compiles_again()


def test_one_entry_cannot_stand_in_for_another(tmp_path, monkeypatch):
    monkeypatch.setenv("PMC_SMC_CACHE_DIR", str(tmp_path))
    for key in "ab":
        cache.store("models", key, key)
    first, second = (tmp_path / "models").iterdir()
    first.replace(second)
    assert cache.load("models", "a") is cache.load("models", "b") is None


def test_a_full_disk_costs_a_compilation_and_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("PMC_SMC_CACHE_DIR", str(tmp_path))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        assert compiles_again()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list((tmp_path / "kernels").iterdir())
