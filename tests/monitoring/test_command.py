"""`nbpkg watch` around unchanged commands: a script, and DDP, FSDP2 and Megatron under torchrun."""

import os
import re
import signal
import subprocess
import sys

import pytest

import nbpkg
from nbpkg.cli import main
from nbpkg.runtime.processes import LOOPBACK
from tests.monitoring.jobs import codes, train
from tests.test_docs import ROOT

SCRIPT = """
import importlib.util, os, sys
assert importlib.util.find_spec("torch") and "torch" not in sys.modules and OWN_SITE
import torch
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(5):
    model(torch.ones(3, 4)).square().sum().backward()
    optimizer.step()
    print("out", step, flush=True)
    if step == 3:
        ENDING
"""


def run(folder, *command, path=ROOT, options=()):
    watching = [sys.executable, "-m", "nbpkg", "watch", "-o", str(folder), *options, "--"] if folder else []
    environment = os.environ | LOOPBACK | {"PYTHONPATH": f"{path}{os.pathsep}{ROOT}", "OMP_NUM_THREADS": "1"}
    return subprocess.run([*watching, *command], env=environment, capture_output=True, text=True, timeout=400)


def torchrun(folder, *job, ranks=2, options=()):
    """Returns the loss that each rank printed for each step."""
    script = ["-m", "tests.monitoring.distributed_jobs"]
    done = run(
        folder,
        sys.executable,
        *script,
        "torchrun",
        f"--nproc-per-node={ranks}",
        *script,
        *job,
        options=options,
    )
    assert done.returncode == 0 and "nbpkg:" not in done.stderr, done.stderr[-3000:]
    found = re.findall(r"rank (\d) step (\d+) loss (\S+)", done.stdout)
    return {(int(step), int(rank)): float.fromhex(loss) for rank, step, loss in found}


def recorded_losses(result):
    return result.table.set_index(["step", "rank"]).loss.dropna().to_dict()


@pytest.mark.parametrize(
    ("ending", "code", "found"),
    [("sys.exit(7)", 7, set()), ("os.kill(os.getpid(), 9)", -signal.SIGKILL, {"unfinished"})],
)
def test_output_signals_and_the_exit_code_pass_through(ending, code, found, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.OWN_SITE = True")
    done = run(tmp_path / "run", sys.executable, "-c", SCRIPT.replace("ENDING", ending), path=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (code, "out 0\nout 1\nout 2\nout 3\n", "")
    result = nbpkg.load(tmp_path / "run")
    assert result.table.step.tolist() == [0, 1, 2, 3] and codes(result) == found


def test_with_no_step_the_verdict_says_why(tmp_path, capsys):
    assert run(tmp_path, "bash", "-c", "exit 3").returncode == 3
    result = nbpkg.load(tmp_path)
    assert codes(result) == {"no_steps"} and "imported torch" in str(result.verdict) and result._repr_html_()
    assert main(["watch", "-o", str(tmp_path / "other"), "--", "no-such-program"]) == 1
    assert "no such program" in capsys.readouterr().err and not (tmp_path / "other").exists()


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
@pytest.mark.outside_ci
def test_two_ranks_are_unharmed_and_agree_with_one(wrapper, tmp_path):
    losses = torchrun(tmp_path / "two", wrapper, options=["--at", "2", "--check", "profile", "precision"])
    assert len(losses) == 32 and losses == torchrun(None, wrapper)
    result = nbpkg.load(tmp_path / "two")
    assert result.ok and recorded_losses(result) == pytest.approx(losses), result
    assert sorted(result.results[2]) == ["precision", "precision-rank1", "profile", "profile-rank1"]
    train(tmp_path / "one", 16)
    comparison = nbpkg.compare_runs(tmp_path / "one", result)
    assert comparison.ok and {"ranks", "wrappers"} <= set(comparison.settings.setting), comparison
    assert comparison.table.grad_norm_b.tolist() == pytest.approx(
        comparison.table.grad_norm_a.tolist(), rel=1e-3
    )


@pytest.mark.slow
def test_a_rank_that_computes_wrongly_is_named(tmp_path):
    torchrun(tmp_path, "ddp", "bad card")
    assert nbpkg.load(tmp_path).faults.to_numpy().tolist() == [
        ["outlier_rank", 0, 1, "forward", "layers.0.mlp.1"],
        ["replicas_differ", 14, 1, "weights", "head.weight"],
    ]


@pytest.mark.slow
def test_a_wrong_gradient_norm_under_fsdp2_is_named(tmp_path):
    torchrun(tmp_path / "b", "fsdp2", "local norm")
    train(tmp_path / "a", 16)
    clipped = nbpkg.load(tmp_path / "a").table.query("grad_norm > 1").step.min()
    first = nbpkg.compare_runs(tmp_path / "a", tmp_path / "b").first_difference
    assert (first.step, first.stage) == (clipped, "update")


@pytest.mark.slow
@pytest.mark.outside_ci
def test_megatron_with_tp_2_and_pp_2(tmp_path):
    losses = torchrun(tmp_path, "megatron", ranks=4, options=["--at", "1", "--check", "profile"])
    assert len(losses) == 10 and losses == torchrun(None, "megatron", ranks=4)
    result = nbpkg.load(tmp_path)
    assert result.ok and recorded_losses(result) == pytest.approx(losses, rel=1e-4), result
    assert len(result.results[1]) == 4 and nbpkg.compare_runs(result, result).ok
