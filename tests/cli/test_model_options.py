"""Every command that takes a model takes the same options, and each option reaches the step."""

import pytest
import torch
from torch import nn

import nbpkg
from nbpkg.cli import main
from tests.planning.files import TINY

COMMANDS = ["profile", "sweep", "precision", "record"]
SEEN = []


def batch(rows=2, columns=8):
    return torch.randn(rows, columns)


def build():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)), batch


def fixed():
    return build()[0], batch()


def loss(output):
    SEEN.append((len(output), output.dtype))
    return output.float().square().mean()


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SEEN.clear()


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("precision", ["--dtype", "--autocast"])
def test_the_batch_the_loss_and_the_dtype_reach_the_step(command, precision):
    options = ["--batch", "rows=5", "--loss", f"{__name__}:loss", precision, "bfloat16", "--device", "cpu"]
    assert main([command, f"{__name__}:build", *options]) == 0
    assert (5, torch.bfloat16) in SEEN and {rows for rows, _ in SEEN} == {5}


def test_a_profile_takes_a_grid_beside_the_batch():
    words = ["profile", f"{__name__}:build", "--repeats", "1", "--batch", "columns=8", "--grid", "rows=1,3"]
    assert main(words) == 0
    flops = nbpkg.load("profile.json").table.groupby("rows").forward_flops.sum()
    assert flops.to_dict() == {rows: 2 * rows * (8 * 8 + 8 * 4) for rows in (1, 3)}


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("model", "size", "cause"),
    [("build", "row=5", "'row'"), ("build", "rows=-1", "negative"), ("fixed", "rows=5", "fixed")],
)
def test_a_size_that_cannot_be_applied_is_refused(command, model, size, cause, capsys):
    assert main([command, f"{__name__}:{model}", "--batch", size]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "option"),
    [
        (["sweep", "rms_norm", "--batch", "rows=1"], "--batch"),
        (["sweep", "rms_norm", "--loss", "a:b"], "--loss"),
        (["sweep", f"{__name__}:build", "--grid", "rows=1"], "--grid"),
        (["profile", str(TINY), "--autocast", "bfloat16"], "--autocast"),
        (["profile", f"{__name__}:build", "--batch", "rows=1", "--grid", "rows=2"], "--batch"),
    ],
)
def test_an_option_that_would_have_no_effect_is_refused(words, option, capsys):
    assert main(words) == 1
    assert capsys.readouterr().err.startswith(option)
