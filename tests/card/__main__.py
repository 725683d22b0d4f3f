"""`make test-card`: the card tests and short benchmarks, within a time limit, as one file to send back.

They run in a child process. A crash or a hang there costs one test, and the rest go on in a new process.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import nbpkg
from nbpkg.results.provenance import provenance
from nbpkg.results.sharing import redact
from nbpkg.runtime.files import atomic_write, check_writable
from nbpkg.runtime.processes import end_process

ROOT = Path(__file__).parents[2]
FILES = ["tests/ascend/test_on_a_card.py", "tests/card/benchmarks.py"]
# Without the project's conftest files and settings, pytest needs no plugin, and no library that a test does not import.
OPTIONS = "-q --tb=short --noconftest -o addopts= --continue-on-collection-errors -p tests.card.plugin"
OFFLINE = {"HF_HUB_OFFLINE": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


def read_log(log):
    """Returns the last entry of each test. A line that a crash cut short is dropped."""
    lines = log.read_text().split("\n")[:-1]
    return {entry["test"]: entry for entry in map(json.loads, lines)}


def run_once(command, log, device, deadline, patience):
    """Runs the tests that have no outcome yet. Returns why it stopped before their end, if it did."""
    environment = os.environ | OFFLINE | {"NBPKG_DEVICE": str(device), "CARD_LOG": str(log)}
    log.touch()
    process = subprocess.Popen(command, cwd=ROOT, env=environment)
    try:
        while process.poll() is None:
            if time.monotonic() > deadline:
                return "the time limit was reached"
            if time.time() - log.stat().st_mtime > patience:
                return f"it hung for {patience:g} s"
            time.sleep(0.2)
        return f"the process ended with code {process.returncode}"
    finally:
        end_process(process)


def run_all(command, device, seconds, patience):
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        while True:
            try:
                why = run_once(command, log, device, deadline, patience)
            except KeyboardInterrupt:
                why, deadline = "it was interrupted", 0
            entries, is_late = read_log(log), time.monotonic() > deadline
            stopped = [entry for entry in entries.values() if entry["outcome"] == "running"]
            for entry in stopped:
                entry.update(outcome="not run" if is_late else "crashed", message=why)
            log.write_text("".join(f"{json.dumps(entry)}\n" for entry in entries.values()))
            if is_late or not stopped:
                waiting = [entry for entry in entries.values() if entry["outcome"] == "not run"]
                for entry in waiting:
                    entry["message"] = why
                return list(entries.values()) or [{"test": "pytest", "outcome": "crashed", "message": why}]


def main():
    parser = argparse.ArgumentParser(
        prog="make test-card", description=__doc__, epilog="Other arguments go to pytest."
    )
    parser.add_argument("--out", default="card-report.json")
    parser.add_argument("--seconds", type=float, default=440, help="the time limit for all tests together")
    parser.add_argument("--patience", type=float, default=180, help="the same for one test")
    args, others = parser.parse_known_args()
    try:
        device = nbpkg.choose_device()
        check_writable(args.out)
    except nbpkg.Error as error:
        parser.error(str(error))
    if device.type == "cpu":
        parser.error("there is no NPU or GPU to test. `nbpkg doctor` says why.")
    if not find_spec("pytest"):
        parser.error("this needs pytest: pip install pytest")
    start = time.monotonic()
    tests = run_all(
        [sys.executable, "-m", "pytest", *OPTIONS.split(), *FILES, *others],
        device,
        args.seconds,
        args.patience,
    )
    for entry in tests:
        entry["message"] = redact(entry.get("message", ""))
    counts = Counter(entry["outcome"] for entry in tests)
    report = {
        **provenance(device, None),
        "seconds": round(time.monotonic() - start),
        "outcomes": counts,
        "tests": tests,
    }
    with atomic_write(args.out) as draft:
        draft.write_text(json.dumps(report, indent=1))
    print(
        f"\n{device}: {', '.join(f'{count} {outcome}' for outcome, count in counts.items())}. Send back {args.out}."
    )
    return 0 if "passed" in counts and counts.keys() <= {"passed", "skipped"} else 1


if __name__ == "__main__":
    sys.exit(main())
