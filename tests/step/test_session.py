"""A model is restored exactly, whatever its forward does to it."""

import copy
import logging
import queue
import random
from collections import OrderedDict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import nbpkg
from nbpkg.step.prepare import prepare
from nbpkg.step.session import open_session
from nbpkg.step.step import Step
from tests.step.training import assert_unharmed, classifier, classifying, plain_loop

X = torch.randn(8, 6)
calls = pytest.mark.parametrize("call", [nbpkg.profile, nbpkg.precision, nbpkg.extract])


def doing(action, **attributes):
    """Returns a model with these attributes, whose forward first calls `action(model)`."""
    model = classifier()[0]
    vars(model).update(attributes)
    model.register_forward_pre_hook(lambda module, _: (action(module), None)[1])
    return model


class Sealed(dict):
    def __setitem__(self, *_):
        raise TypeError("sealed")

    clear = update = pop = __delitem__ = __setitem__


@calls
def test_what_did_not_change_is_not_written_to(call):
    model = doing(lambda _: None, settings=Sealed(a=1))
    versions = [each._version for each in model.parameters()]
    call(model, X)
    assert model.settings == {"a": 1} and [each._version for each in model.parameters()] == versions


def test_one_failed_restore_does_not_stop_the_others():
    model = doing(lambda _: None, settings=Sealed(a=1), seen=[1])
    before = copy.deepcopy(model.state_dict())
    with (
        pytest.raises(nbpkg.Error, match=r"Could not restore Sequential\.settings.*sealed"),
        open_session(prepare(model)),
    ):
        dict.__setitem__(model.settings, "a", 2)
        model.seen.append(2)
        model[0].weight.data.zero_()
        model.eval()
    assert model.seen == [1] and model.training and "a" in model.settings
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_an_interrupt_while_comparing_does_not_stop_the_restore():
    class Interrupting(list):
        armed = False

        def __iter__(self):
            if self.armed:
                self.armed = False
                raise KeyboardInterrupt
            return super().__iter__()

    model = doing(lambda _: None, seen=Interrupting([1]))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(KeyboardInterrupt), open_session(prepare(model)):
        model.seen.append(2)
        model.seen.armed = True
        model[0].weight.data.zero_()
    assert model.seen == [1]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_isolated_runs_are_identical():
    model, runs = classifier(block=Stateful)[0], []
    with open_session(prepare(model), plain=True) as session:
        step = Step(session, X)
        for _ in range(2):
            step.clear_gradients()
            with step.isolated(seed=0):
                step.backward(loss := step.forward(step.fresh_batch()))
                runs.append([loss.item(), model[0].weight.grad.tolist()])
    assert runs[0] == runs[1]


keys = st.lists(st.integers(0, 6), unique=True)


@given(
    st.sampled_from([list, set, deque, lambda x: deque(x, 7), dict.fromkeys, OrderedDict.fromkeys]),
    keys,
    keys,
)
def test_any_container_gets_its_items_back_in_order(kind, before, after):
    model = nn.Linear(1, 1)
    model.nested = {"inner": [container := kind(before)]}
    with open_session(prepare(model)):
        container.clear()
        container.update(kind(after)) if hasattr(container, "update") else container.extend(after)
    assert model.nested["inner"][0] is container
    assert container == kind(before) and (kind is set or list(container) == before)


class Warmup:
    steps = 0


class Stateful(nn.Module):
    """Changes every kind of state in forward, and its result depends on them all."""

    def __init__(self, width):
        super().__init__()
        self.weight, self.codes = nn.Parameter(torch.eye(width)), nn.Parameter(torch.ones(width), False)
        self.listed = [self.weight]
        self.register_buffer("history", torch.zeros(0))
        self.warmup, self.counts, self.notes = Warmup(), np.zeros(1), SimpleNamespace(seen=[])
        self.lazy = None

    def forward(self, x):
        self.warmup.steps += 1
        self.counts += 1
        self.notes.seen.append(1)
        self.history = torch.cat([self.history, self.history.new_ones(1)])
        self.codes.data.mul_(0.9)
        self.weight.data = self.weight.data * 0.99
        self.lazy = torch.rand(()).item() if self.lazy is None else self.lazy
        count = self.warmup.steps + self.counts[0] + len(self.notes.seen) + len(self.history) + self.lazy
        return x @ self.listed[0] * self.codes + 1 / count


def test_state_of_every_kind_is_restored():
    assert_unharmed(lambda: classifying(*classifier(block=Stateful)))


@calls
@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (torch.Generator().manual_seed, lambda g: torch.rand((), generator=g).item()),
        (random.Random, random.Random.random),
        (np.random.default_rng, lambda g: g.random()),
        (np.random.RandomState, lambda g: g.rand()),
    ],
)
def test_a_generator_of_the_models_own_is_restored(call, make, draw):
    expected = draw(make(3))
    model = doing(lambda module: draw(module.generator), generator=make(3))
    call(model, X)
    assert draw(model.generator) == expected


def adversarial():
    """The loss closes over a second network, which the same optimizer trains."""
    model, x, y = classifier()
    critic = nn.Sequential(nn.utils.spectral_norm(nn.Linear(3, 3)), nn.BatchNorm1d(3))
    scale = nn.Parameter(torch.ones(()))

    def loss(output, target):
        return nn.functional.cross_entropy(critic(output * scale), target)

    optimizer = torch.optim.AdamW([*model.parameters(), *critic.parameters(), scale], 1e-2)
    return plain_loop(model, optimizer, (x, y), lambda: loss(model(x), y), loss=loss)


def centred():
    """The loss is a method of an object with a running mean."""

    class Centring:
        centre = torch.zeros(3)

        def loss(self, output, target):
            self.centre = 0.9 * self.centre + 0.1 * output.detach().mean(0)
            return nn.functional.cross_entropy(output - self.centre, target)

    (model, x, y), loss = classifier(), Centring().loss
    return plain_loop(
        model, torch.optim.SGD(model.parameters(), 0.1), (x, y), lambda: loss(model(x), y), loss=loss
    )


def self_scheduling():
    class Annealed(torch.optim.Adam):
        def step(self):
            super().step()
            self.schedule.step()

    model, x, y = classifier()
    optimizer = Annealed(model.parameters(), 1e-2)
    optimizer.schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 10)
    return classifying(model, x, y, optimizer)


@pytest.mark.parametrize("build", [adversarial, centred, self_scheduling])
def test_what_the_loss_and_the_optimizer_lead_to_is_restored(build):
    assert_unharmed(build)


def test_hooks_on_every_optimizer_are_not_triggered():
    model, fired = classifier()[0], []
    with register_optimizer_step_post_hook(lambda *_: fired.append(1)):
        nbpkg.profile(model, X, optimizer=(optimizer := torch.optim.SGD(model.parameters())), repeats=1)
        optimizer.step()
    assert fired == [1]


def test_a_teacher_on_torchs_fused_path_is_not_called_nondeterministic():
    class Student(nn.Module):
        def __init__(self):
            super().__init__()
            self.teacher = nn.TransformerEncoderLayer(64, 4, 64, batch_first=True).eval()
            self.shift = nn.Parameter(torch.zeros(()))

        def forward(self, x):
            with torch.no_grad():
                target = self.teacher(x)
            return target * (x + self.shift)

    assert nbpkg.extract(Student(), torch.randn(2, 8, 64)).proof == "bit for bit"


def test_what_other_threads_use_is_left_alone():
    model = doing(lambda module: module.jobs.put(1), jobs=queue.Queue(), log=logging.getLogger())
    nbpkg.extract(model, X)
    assert model.jobs.qsize() == 2


@calls
def test_an_optimizer_that_steps_in_backward_is_not_triggered(call):
    model, fired = classifier()[0], []
    model[0].weight.register_post_accumulate_grad_hook(fired.append)
    result = call(model, X)
    assert not fired and "accumulated were not run" in result._repr_html_()


@calls
def test_weights_that_train_unmerges_are_merged_again(call):
    class Merged(nn.Linear):
        def train(self, mode=True):
            self.weight.data += (self.training - mode) * 0.1
            return super().train(mode)

    model = nn.Sequential(Merged(6, 6), nn.Linear(6, 2)).eval()
    before = model(X)
    call(model, X)
    assert torch.equal(model(X), before) and not model[0].training


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript():
    model = classifier()[0].eval()
    model[1] = torch.jit.script(model[1])
    before = model(X)
    assert nbpkg.profile(model, X, repeats=1).table.backward_ms.sum() > 0
    with pytest.raises(nbpkg.Error, match="TorchScript"):
        nbpkg.profile(model, X, dtype="bfloat16")
    assert torch.equal(model(X), before) and all(each.grad is None for each in model.parameters())


def test_a_wrapper_that_cannot_be_restored_is_refused():
    wrapper = type("DeepSpeedEngine", (nn.Sequential,), {"__module__": "deepspeed.runtime.engine"})
    with pytest.raises(nbpkg.Error, match=r"DeepSpeedEngine.*before `deepspeed\.initialize`"):
        nbpkg.profile(wrapper(doing(lambda _: pytest.fail("it ran"))), X)
    with pytest.raises(nbpkg.Error, match="Only Megatron's"):
        nbpkg.profile([nn.Linear(6, 6), nn.Linear(6, 6)], X)
