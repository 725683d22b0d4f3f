"""Plans against runs that others published from real cards.

The scripts are read from the git clones that MINDSPEED_LLM and SIMUMAX name. With `--fit`, the A2's shares are
fitted anew.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

import nbpkg
from nbpkg.planning.costs.hardware import CARDS
from tests.planning.files import b200_script

PUBLISHED = Path(__file__).with_name("published")
FITTED = ["efficiency", "attention_efficiency", "memory_efficiency", "link_efficiency", "overlap"]


def from_clone(variable, commit, path):
    command = ["git", "-C", os.environ[variable], "show", f"{commit}:{path}"]
    return subprocess.run(command, capture_output=True, check=True).stdout


def own_row(script, **options):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "run.sh")).write_bytes(script)
        return nbpkg.plan(path, search=False, **options).table.iloc[0]


def predicted(runs, **options):
    """Returns the planner's row for each of MindSpeed-LLM's published runs."""
    rows = [
        own_row(
            from_clone("MINDSPEED_LLM", run.commit, run.script),
            devices=run.cards,
            vocab_size=None if pd.isna(run.vocab_size) else int(run.vocab_size),
            **options,
        )
        for run in runs.itertuples()
    ]
    return pd.DataFrame(rows, index=runs.index)


def report(names, **errors):
    table = pd.DataFrame(errors).set_axis([Path(name).stem for name in names])
    print(table.to_string(float_format="{:+.1%}".format, na_rep=""))
    for name, column in table.items():
        size = column.dropna().abs()
        close = f"{(size <= 0.1).sum()} of {len(size)} within 10%"
        print(f"{name}: median {size.median():.2%}, worst {size.max():.1%}, {close}")


def memory():
    runs = pd.read_csv(PUBLISHED / "memory.csv", dtype={"commit": str})
    rows = predicted(runs)
    report(
        runs.script,
        held=rows.held_bytes / 2**20 / runs.held_mib - 1,
        first_step_peak=rows.first_step_peak_bytes / 2**20 / runs.first_step_peak_mib - 1,
    )


def throughput():
    runs = pd.read_csv(PUBLISHED / "throughput.csv", dtype={"commit": str})

    def log_ratios(shares):
        rows = predicted(runs, hardware=dict(zip(FITTED, map(float, shares), strict=True)))
        return np.log(rows.tokens_per_s / runs.cards / runs.tokens_per_s_per_card)

    shares = [getattr(CARDS["A2"], name) for name in FITTED]
    report(runs.script, tokens_per_s=np.expm1(log_ratios(shares)))
    if "--fit" in sys.argv:
        fit = least_squares(
            log_ratios, shares, bounds=(0.01, 1), diff_step=1e-3, loss="soft_l1", f_scale=0.05
        )
        print(dict(zip(FITTED, fit.x.round(2).tolist(), strict=True)))
        # To first order, leaving a run out of the fit divides its residual by one less its leverage.
        slopes = np.column_stack(
            [(log_ratios(fit.x - step) - fit.fun) for step in np.eye(len(FITTED)) * 1e-3]
        )
        leverage = np.diag(slopes @ np.linalg.pinv(slopes))
        report(runs.script, left_out=np.expm1(fit.fun / (1 - leverage)))


def recent_throughput():
    """An A3's figures are for a card of two dies. Samples have the length that a plan assumes."""
    runs = pd.read_csv(PUBLISHED / "throughput-2026.csv", dtype={"commit": str})
    errors = []
    for run in runs.itertuples():
        row = own_row(from_clone("MINDSPEED_LLM", run.commit, run.script), card=run.card, devices=run.devices)
        cards = run.devices / (2 if run.card == "A3" else 1)
        errors.append(row.tokens_per_s / cards / run.tokens_per_s_per_card - 1)
    report(runs.script, tokens_per_s=errors)


def b200():
    summary = json.loads(from_clone("SIMUMAX", "v1.2", "docs/b200/b200_release_v1.2_summary.json"))
    runs = [run for run in summary["rows"] if run["model"].startswith("llama") and run["mbc"] == 4]
    errors = []
    for run in runs:
        sizes = {name: int(size) for name, size in re.findall(r"_(l|tp|cp|pp|dp|seq)(\d+)", run["case"])}
        row = own_row(b200_script(run["model"], **sizes).encode(), card="H100")
        errors.append(row.peak_bytes / 2**30 / run["real_alloc_gib"] - 1)
    report([run["case"] for run in runs], steady_peak=errors)


if __name__ == "__main__":
    for variable, benchmarks in {
        "MINDSPEED_LLM": [memory, throughput, recent_throughput],
        "SIMUMAX": [b200],
    }.items():
        if variable not in os.environ:
            print(f"Not run: set {variable} to a clone.")
            continue
        for benchmark in benchmarks:
            benchmark()
