import itertools
import os
import signal
import time

import pytest
import torch

import nbpkg
from nbpkg.cli import main
from nbpkg.kernels.checking.other_rules import assert_rtol_equal, msprobe
from nbpkg.kernels.ops.group_points.backends import gather
from tests.kernels.suspects import BROKEN, kernel

TILED = BROKEN["drops the channels after the last tile"]
BOTH = {"direction": ["forward", "backward"]}


def sweep(implementation=None, grid=None, **options):
    return nbpkg.sweep("group_points", implementation=implementation, grid=grid, **options)


@pytest.fixture(scope="module")
def buggy():
    return sweep(TILED, {"C": [3, 8, 12, 16, 31, 32], "B": [1, 4], **BOTH}, device="cpu")


def test_failures_are_explained(buggy):
    assert not buggy.ok
    assert "C is not a multiple of 8" in repr(buggy) and "direction is backward" in repr(buggy)
    assert len(buggy.failures) == 6 and buggy.verdict.findings[0].code == "wrong_result"
    with pytest.raises(AssertionError, match="6 of 24"):
        buggy.assert_ok()
    ax = buggy.plot(x="C", y="direction")
    assert (ax.collections[0].get_array() > 0).tolist() == [[False] * 6, [True, False] * 3]


def test_replay_gives_the_inputs_the_worst_elements_and_a_small_case(buggy):
    replay = buggy.replay(buggy.failures.index[-1])
    features = replay.inputs[0].requires_grad_()
    got, right = (
        torch.autograd.grad(f(features, replay.inputs[1]), features, replay.gradients)[0]
        for f in (TILED, gather)
    )
    worst = replay.worst.iloc[0]
    assert (
        worst.error == pytest.approx(float((got - right).abs().max())) == buggy.failures.max_abs_err.iloc[-1]
    )
    assert (worst.got, worst.position[1] // 8) == (0, 3)
    assert [replay.smallest[axis] for axis in ("B", "C", "N", "npoints", "nsample")] == [1] * 5


def test_a_loaded_sweep_replays(buggy, tmp_path):
    loaded = nbpkg.load(buggy.save(tmp_path / "a.json"))
    with pytest.raises(nbpkg.Error, match="Pass `implementation=`"):
        loaded.replay()
    assert loaded.replay(implementation=TILED, shrink=False).worst.equals(buggy.replay(shrink=False).worst)
    assert loaded.replay(implementation="cpu").status == "pass"


def test_inputs_depend_on_the_seed_and_the_case_alone():
    def seen(grid, seed=0):
        found = {}
        sweep(lambda f, i: found.setdefault(f.shape[1], gather(f, i)), grid, seed=seed)
        return found[5]

    state = torch.get_rng_state()
    assert torch.equal(seen({"C": [5, 9]}), seen({"B": 2, "C": [7, 9, 5]}))
    assert not torch.equal(seen({"C": 5}), seen({"C": 5}, seed=1))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_varying_order_of_addition_is_reported():
    orders = itertools.cycle([[0, 1, 2], [1, 2, 0]])
    total = nbpkg.Kernel(
        "sum", inputs=lambda: torch.tensor([1, 2**-24, 2**-24]), reference=torch.sum, axes={}
    )
    for strict in (False, True):
        result = nbpkg.sweep(
            total, implementation=lambda x: sum(x[next(orders)]), grid={}, deterministic=strict
        )
        assert result.table.deterministic.tolist() == [False]
        assert "not_deterministic" in [each.code for each in result.verdict.findings]
        assert result.ok != strict


def test_accumulating_in_the_input_dtype_can_be_allowed():
    narrow, grid = (
        BROKEN["adds half types in their own precision"],
        {"dtype": ["fp16", "bf16"], "N": 4, **BOTH},
    )
    assert not sweep(narrow, grid).ok
    assert sweep(narrow, grid, accumulate="input").ok
    assert not sweep(BROKEN["overwrites and does not add"], grid, accumulate="input").ok


def test_other_rules_are_as_lenient_as_the_originals():
    exact = torch.ones(2**21, dtype=torch.float64)
    corrupted = [exact.float().index_fill(0, torch.arange(count), 1e30) for count in (209, 210)]
    assert [assert_rtol_equal(each, exact) for each in corrupted] == ["pass", "fail"]
    assert assert_rtol_equal(torch.zeros(9), torch.full([9], 5e-5)) == "pass"
    assert assert_rtol_equal(*[torch.tensor([torch.inf])] * 2) == "fail"
    assert [msprobe(exact.float() * 100 + by, exact * 100) for by in (0.001, 0.05, 1)] == [
        "pass",
        "warning",
        "fail",
    ]
    grid = {"C": 512, "N": 1000, "npoints": 100, "direction": "backward"}
    row = sweep(BROKEN["gets one element wrong"], grid, rules=["assertRtolEqual", "msprobe"]).table.iloc[0]
    assert row[["status", "assertRtolEqual", "msprobe"]].tolist() == ["fail", "pass", "pass"]


def test_an_exception_is_a_row():
    rows = sweep(None, {"npoints": [0, 4], "direction": "backward"}).table
    assert rows.status.tolist() == ["error", "pass"]
    assert "can not be a empty Tensor" in rows.message[0]


def test_a_backward_with_no_gradient_to_check_does_not_pass():
    negate = nbpkg.Kernel("neg", inputs=lambda: torch.arange(3), reference=torch.neg, axes={})
    assert nbpkg.sweep(negate, implementation=torch.neg, grid=BOTH).table.status.tolist() == [
        "pass",
        "inconclusive",
    ]


@pytest.mark.old_torch
@pytest.mark.slow
def test_a_crash_or_a_hang_is_a_row():
    def fragile(features, indices):  # local, so it is pickled by value as a notebook's function is
        if features.shape[1] == 2:
            os.kill(os.getpid(), signal.SIGSEGV)
        time.sleep(600 * (features.shape[1] == 4))
        return nbpkg.group_points(features, indices)

    rows = sweep(fragile, {"C": [1, 2, 3, 4]}, isolate=True, timeout=5).table
    assert rows.status.tolist() == ["pass", "error", "pass", "error"]
    assert "SIGSEGV" in rows.message[1] and "timed out" in rows.message[3]


def test_an_interrupted_sweep_resumes(tmp_path):
    seen = []

    def interrupted(features, indices):
        seen.append(features.shape[1])
        if len(seen) == 5:
            raise KeyboardInterrupt
        return gather(features, indices)

    grid = {"C": [1, 2, 3, 4]}
    first = sweep(interrupted, grid)
    assert first.table.C.tolist() == [1, 2] and not first.ok
    assert sweep(interrupted, grid, resume=first.save(tmp_path / "a.json")).ok
    assert seen[5:] == [3, 3, 4, 4]
    for change in ({"implementation": kernel()}, {"seed": 1}):
        with pytest.raises(nbpkg.Error, match="cannot be resumed"):
            sweep(**{"implementation": interrupted, "grid": grid, "resume": first} | change)


def test_a_case_too_large_is_refused_before_it_allocates(monkeypatch):
    monkeypatch.setattr("nbpkg.runtime.devices.free_bytes", lambda _: 16 * 2**30)
    rows = sweep(pytest.fail, {"B": 64, "C": 512, "npoints": 2048, "nsample": 33, **BOTH}).table
    assert rows.message.str.startswith("Refused").all()


def test_a_sweep_in_which_nothing_ran_is_not_ok():
    result = sweep("mx_driving", {"C": [8, 2000]})
    assert set(result.table.status) == {"unsupported"} and not result.ok
    assert result.verdict.findings[0].code == "nothing_judged"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"c": [1]}}, "Did you mean 'C'"),
        ({"grid": {"C": [-1]}}, "integers"),
        ({"grid": {"dtype": "int8"}}, "no value 'int8'"),
        ({"implementation": "tritn"}, "Did you mean 'triton'"),
        ({"rules": ["allclose"]}, "no rule"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(nbpkg.Error, match=message):
        sweep(**options)


def test_the_command_saves_and_sets_its_exit_code(tmp_path):
    command = [
        "sweep",
        "group_points",
        "-o",
        str(tmp_path / "a.json"),
        "--grid",
        "C=3,8",
        "direction=backward",
    ]
    assert main(command) == 0
    assert main([*command, "--implementation", f"{__name__}:TILED"]) == 1
    assert nbpkg.load(tmp_path / "a.json").table.status.tolist() == ["fail", "pass"]
