import io
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nbpkg import create_lr_scheduler, create_optimizer
from tests.optimizer.models import Classifier, config


def pair(steps_per_epoch=10, **changes):
    optimizer = create_optimizer(Classifier(), config(**changes))
    return optimizer, create_lr_scheduler(optimizer, config(**changes), steps_per_epoch)


def run(optimizer, scheduler, steps):
    rates = []
    for _ in range(steps):
        rates.append([group["lr"] for group in optimizer.param_groups])
        optimizer.step()
        scheduler.step()
    return rates


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ("cosine", [1, 0.5, 0.1, 0.1, 0.1]),
        ("cosine_rescaled", [1, 0.55, 0.186, 0.1, 0.1]),
        ("linear", [1, 0.55, 0.28, 0.1, 0.1]),
        ("Constant", [1] * 5),
    ],
)
def test_known_values(shape, expected):
    rates = run(*pair(lr_scheduler=shape), 211)
    assert [rates[step][0] for step in (0, 5, 10, 60, 90, 110, 210)] == pytest.approx(
        [0, 0.5, *expected], abs=1e-3
    )
    assert all(stem == head * 0.125 for head, *_, stem in rates)


@given(st.integers(1, 5), st.floats(0, 1), st.integers(1, 9))
def test_cosine_follows_its_formula_with_any_warm_up(epochs, share, per_epoch):
    total, warmup = epochs * per_epoch, epochs * share * per_epoch
    rates = run(*pair(per_epoch, epochs=epochs, warmup_epochs=epochs * share), 3 * total + 1)
    for step, (rate, *_) in enumerate(rates):
        falling = max(0.1, math.cos(math.pi / 2 * (step - warmup) / max(1, total - warmup)) ** 2)
        assert rate == pytest.approx(
            step / max(1, warmup) if step < warmup else falling if step <= total else 0.1
        )


@pytest.mark.parametrize("scheduler_made_first", [True, False])
def test_resuming_is_exact(scheduler_made_first):
    first, file = pair(), io.BytesIO()
    run(*first, 37)
    torch.save([each.state_dict() for each in first], file)
    states = torch.load(io.BytesIO(file.getvalue()))
    optimizer, scheduler = pair()
    optimizer.load_state_dict(states[0])
    scheduler = scheduler if scheduler_made_first else create_lr_scheduler(optimizer, config(), 10)
    scheduler.load_state_dict(states[1])
    assert run(optimizer, scheduler, 90) == run(*first, 90)


def test_accumulation_is_pointed_out():
    with pytest.warns(UserWarning, match="accum_iter is 8.*optimizer updates"):
        pair(accum_iter=8)
