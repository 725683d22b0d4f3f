"""Runs each benchmark in a process of its own, since some measure imports or peak memory."""

import subprocess
import sys

for name in sys.argv[1:] or [
    "profile",
    "precision",
    "faults",
    "watch",
    "watch_faults",
    "group_points",
    "sweep",
    "opinfo",
    "operators",
    "plan",
    "cards",
    "scripts",
    "response",
]:
    print(f"\n== {name} ==", flush=True)
    subprocess.run([sys.executable, "-m", f"tests.benchmarks.{name}"], check=True)
