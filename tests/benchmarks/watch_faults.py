"""Planted faults, as `nbpkg.compare_runs` and Huawei's msprobe (`mindstudio-probe`) see them.

Each case is one run, compared with a healthy float32 run. A faulty run ends two steps after the one where
its fault begins. Arguments choose cases by name.

msprobe records every step with `PrecisionDebugger(task="statistics", level="mix")`, which covers modules and
torch calls. A step runs from the making of its batch to the end of the optimizer's and scheduler's updates.
`msprobe compare -tp ... -gp ...` then compares each step's two dump.json files, with its default thresholds.
Its tensor and MD5 dumps, its monitor and its configuration check are not used.

An alarm is nbpkg's `first_difference`, or a row whose `Result` msprobe gives as "error" or "warning". A tool
names a fault if its first alarm is at the step where the fault begins, whatever the alarm points at. A
second table shows what it points at (for msprobe, that step's first error, or else its first warning).

Seconds are CPU seconds, of the case's run with its training and of the comparison, without imports or the
making of the debugger. Disk is the record of the case's run, without msprobe's comparison tables.
"""

import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from time import process_time

import pandas as pd
import torch

import nbpkg
from tests.monitoring.jobs import Language, train
from tests.monitoring.test_compare import FAULTS

# The run's options, the step where its fault begins, and its length.
CASES = {name: (options, step, step + 3) for name, (options, step, *_) in FAULTS.items()}
CASES |= {"healthy, the same": ({}, None, 3), "healthy, bfloat16": ({"autocast": torch.bfloat16}, None, 10)}


def options_of(case, healthy):
    options = CASES[case][0]
    return {"kind": options.get("kind", Language)} if healthy else options


def nbpkg_record(folder, case, steps, healthy=False):
    start = process_time()
    train(folder, steps, **options_of(case, healthy))
    return process_time() - start


def nbpkg_compare(a, b, steps):
    start = process_time()
    first = nbpkg.compare_runs(a, b).first_difference
    alarm = (None, "") if first is None else (first.step, f"{first.stage}: {first['name']}")
    return *alarm, process_time() - start


def msprobe_record(folder, case, steps, healthy=False):
    from msprobe.pytorch import PrecisionDebugger

    debugger = PrecisionDebugger(task="statistics", level="mix", dump_path=str(folder))
    options, models = options_of(case, healthy), []

    def prepare(model):
        options.get("prepare", lambda model: None)(model)
        models.append(model)

    def data(step):  # the first hook that a step calls
        if step:
            debugger.stop()
            debugger.step()
        debugger.start(models[0])
        return options.get("data", lambda step: step)(step)

    start = process_time()
    train(None, steps, **options | {"prepare": prepare, "data": data})
    debugger.stop()
    return process_time() - start


def msprobe_compare(a, b, steps):
    from msprobe.msprobe import main as command

    alarms, seconds = [], 0
    for step in range(steps):
        golden, target = (str(next(run.glob(f"step{step}/*/dump.json"))) for run in (a, b))
        output = b.with_name(f"{b.name}-compared-{step}")
        sys.argv = ["msprobe", "compare", "-tp", target, "-gp", golden, "-o", str(output)]
        start = process_time()
        command()
        seconds += process_time() - start
        rows = pd.read_csv(next(output.glob("*.csv")))
        for level in ("error", "warning"):
            for _, row in rows[rows.Result == level].head(1).iterrows():
                alarms.append((step, f"{row['NPU Name']} {row.Err_message}"))
    return *(alarms[0] if alarms else (None, "")), seconds


def silence():
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def in_a_child(function, *arguments):
    """msprobe patches torch, so each call has a new process, forked from one that only did the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([train.__module__, "torch._dynamo", "msprobe.pytorch", "msprobe.msprobe"])
    with ProcessPoolExecutor(1, context, silence) as pool:
        return pool.submit(function, *arguments).result()


def measure(cases, root, record, compare, call=lambda function, *arguments: function(*arguments)):
    kinds, rows = {case: options_of(case, True)["kind"].__name__ for case in cases}, {}
    for kind in set(kinds.values()):
        longest = max((case for case in cases if kinds[case] == kind), key=lambda case: CASES[case][2])
        call(record, root / kind, longest, CASES[longest][2], True)
    for number, case in enumerate(cases):
        (_, begins, steps), folder = CASES[case], root / str(number)
        recording = call(record, folder, case, steps)
        step, alarm, comparing = call(compare, root / kinds[case], folder, steps)
        if begins is None:
            named = "quiet" if step is None else "false alarm"
        else:
            named = {None: "no", begins: "yes"}.get(step) or ("late" if step > begins else "early")
        disk = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        rows[case] = named, "-" if step is None else step, recording, comparing, round(disk / 1e3), alarm
    return pd.DataFrame(rows.values(), cases, ["named", "step", "record s", "compare s", "kB", "alarm"])


def main():
    cases = sys.argv[1:] or list(CASES)
    tools = {"nbpkg": (nbpkg_record, nbpkg_compare)}
    if find_spec("msprobe"):
        tools["msprobe"] = msprobe_record, msprobe_compare, in_a_child
    else:
        print("msprobe is not installed (pip install mindstudio-probe), so only nbpkg is measured.")
    lengths = [("-" if CASES[case][1] is None else CASES[case][1], CASES[case][2]) for case in cases]
    tables = {"run": pd.DataFrame(lengths, cases, ["begins", "steps"])}
    for tool, functions in tools.items():
        with tempfile.TemporaryDirectory() as root:
            tables[tool] = measure(cases, Path(root), *functions)
    table = pd.concat(tables, axis=1)
    print(table.drop(columns="alarm", level=1).round(2).to_string(), end="\n\n")
    print(table.xs("alarm", axis=1, level=1).to_string())


if __name__ == "__main__":
    main()
