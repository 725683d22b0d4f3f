"""Faults that one call's values would hide: in later calls, behind zeros, in choices, masks and the update."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import nbpkg
from tests.model_check.sweep.test_sweep_model import Spoiling, Then, X, net, swept

aten = torch.ops.aten
FAULTS = {
    "zeros": lambda y, x: y.zero_(),
    "unchanged": lambda y, x: y.copy_(x),
    "scaled": lambda y, x: y.mul_(1.1),
    "NaN": lambda y, x: y[(0,) * y.ndim].fill_(torch.nan),
}


def second_time(operator, fault, dtype=torch.float32):
    """A device on which an operator is wrong once, in its second call."""
    calls = []

    def spoil(result, x, *_):
        calls.append(None)
        if len(calls) == 2:
            fault(result[0] if isinstance(result, tuple) else result, x)

    return Spoiling(operator, spoil, dtype)


def blamed(result):
    return [(row.operator.split(".")[1], row.module, row.direction) for row in result.failures.itertuples()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_kernel_that_is_wrong_only_in_its_second_call(fault, dtype):
    model = nn.Sequential(nn.Sigmoid(), nn.Sigmoid(), nn.Sigmoid())
    with second_time(aten.sigmoid.default, FAULTS[fault], dtype):
        result = swept(model, X.to(dtype))
    assert blamed(result) == [("sigmoid", "1", "forward")] and "right when run again" in repr(result)


def attention(x):
    heads = x.view(1, 1, *x.shape)
    return functional.scaled_dot_product_attention(heads, heads.flip(2), heads.flip(3))[0, 0]


@pytest.mark.parametrize(
    ("operator", "fault", "direction"),
    [
        (aten._scaled_dot_product_flash_attention_for_cpu, "NaN", "forward"),
        (aten._scaled_dot_product_flash_attention_for_cpu_backward, "scaled", "backward"),
    ],
)
@pytest.mark.parametrize("function", [attention, lambda x: checkpoint(attention, x, use_reentrant=False)])
def test_attention_that_is_wrong_in_the_middle_layer(function, operator, fault, direction):
    with second_time(operator.default, FAULTS[fault]):
        result = swept(nn.Sequential(*(Then(function) for _ in range(3))), X.clone().requires_grad_())
    assert blamed(result)[0] == ("scaled_dot_product_attention", "1", direction)


def test_a_fault_on_a_later_calls_values_is_kept_for_replay():
    model = nn.Sequential(Then(torch.sin), Then(lambda x: (100 * x).sin()))
    with Spoiling(aten.sin.default, lambda y, x: y.masked_fill_(x > 50, 0)):
        result = swept(model)
        assert blamed(result) == [("sin", "1", "forward")] and result.replay().status == "fail"


def test_checking_the_step_leaves_its_random_numbers_alone():
    drawn = []
    model = nn.Sequential(nn.Sigmoid(), nn.Sigmoid(), Then(lambda x: drawn.append(torch.rand(3)) or x))
    with second_time(aten.sigmoid.default, FAULTS["scaled"]):
        swept(model, seed=5)
    assert torch.equal(drawn[0], torch.rand(3, generator=torch.Generator().manual_seed(5)))


def scaling(forward, backward):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return forward(x, weight)

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            return backward(gradient, weight), (gradient * x).sum(0)

    return Scale


@pytest.mark.parametrize(
    ("value", "wrong"),
    [(0.0, lambda x, weight: -2 * x * weight), (1.0, lambda x, weight: x.clone())],
    ids=["a fresh adapter", "a fresh norm"],
)
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_kernel_that_is_right_on_zeros_or_ones(direction, value, wrong):
    kernel = scaling(**{"forward": torch.mul, "backward": torch.mul, direction: wrong})
    weight = torch.full([16], value, requires_grad=True)
    model = Then(lambda x: kernel.apply(x, weight))
    result = swept(model, X.clone().requires_grad_(), references={"Scale": torch.mul})
    assert result.failures[["operator", "direction"]].to_numpy().tolist() == [["Scale", direction]]


def test_a_later_call_that_a_weight_of_zeros_hides():
    model = nn.Sequential(small(), nn.Tanh(), small(), nn.Tanh())
    nn.init.zeros_(model[2].weight)
    with Spoiling(aten.tanh.default, lambda y, x: y.mul_(2 if x.abs().max() < 0.5 and y.min() < 0 else 1)):
        assert blamed(swept(model)) == [("tanh", "3", "forward")]
    assert not model[2].weight.any()


@pytest.mark.parametrize(
    ("name", "function", "spoil"),
    [
        ("topk", lambda x: x.topk(2)[1], lambda out, x, *_: out[1].copy_(x.argsort(-1)[:, :2])),
        ("argmax", lambda x: x.argmax(-1, True), lambda out, x, *_: out.zero_()),
        ("sort", lambda x: x.argsort(-1), lambda out, x, *_: out[1].copy_(out[1].flip(-1))),
    ],
)
def test_a_choice_must_be_right_and_may_break_a_tie(name, function, spoil):
    model = Then(lambda x: x.gather(-1, function(x.round())))
    assert swept(model).failures.empty
    with Spoiling(getattr(aten, name).default, spoil):
        assert blamed(swept(model)) == [(name, "(model)", "forward")]


@pytest.mark.parametrize(
    ("operator", "fault"),
    [
        (aten.native_dropout.default, lambda y, x: y.mul_(0.75)),
        (aten.native_dropout.default, FAULTS["zeros"]),
        (aten.bernoulli_.float, lambda y, x: y.fill_(1)),
        (aten.bernoulli_.float, FAULTS["scaled"]),
    ],
    ids=["no scale", "drops all", "drops nothing", "not a mask"],
)
def test_dropout_is_judged_given_its_mask(operator, fault):
    is_fused = operator is aten.native_dropout.default
    dropout = Then(lambda x: torch.native_dropout(x, 0.25, True)[0]) if is_fused else nn.Dropout(0.25)
    model, x = nn.Sequential(dropout, copy.copy(dropout)), X.repeat(8, 1).requires_grad_()
    with second_time(operator, fault):
        assert blamed(swept(model, x))[0] == (operator._opname, "1", "forward")
    assert swept(model, x).ok


def test_running_statistics_that_a_later_call_leaves_unchanged():
    model = nn.Sequential(nn.BatchNorm1d(16), Then(torch.exp), nn.BatchNorm1d(16))
    reset = lambda _, x, weight, bias, mean, *__: x.min() <= 0 or mean is None or mean.zero_()  # noqa: E731
    with Spoiling(aten.native_batch_norm.default, reset):
        assert blamed(swept(model)) == [("native_batch_norm", "2", "forward")]


def small():
    torch.manual_seed(0)
    return nn.Linear(16, 16, bias=False)


@pytest.mark.parametrize(
    ("kind", "options", "dtype", "operator"),
    [
        (torch.optim.AdamW, {"foreach": False}, "bfloat16", "addcdiv_"),
        (torch.optim.Adam, {"foreach": True}, "float32", "_foreach_addcdiv_"),
        (torch.optim.AdamW, {"fused": True}, "float32", "_fused_adamw_"),
        (torch.optim.SGD, {"fused": True, "momentum": 0.9}, "float32", "_fused_sgd_"),
    ],
)
def test_a_healthy_update_passes_and_leaves_the_optimizer_as_it_was(kind, options, dtype, operator):
    model = small()
    optimizer = kind(model.parameters(), lr=1e-5, **options)
    model(X).sum().backward()
    optimizer.step()
    before = copy.deepcopy([model.weight, model.weight.grad, optimizer.state[model.weight]])
    result = swept(model, optimizer=optimizer, dtype=dtype)
    rows = result.table[result.table.direction == "update"]
    assert result.ok and (rows.status == "pass").all(), result
    assert {operator, "linalg_vector_norm"} <= {each.split(".")[1] for each in rows.operator}
    after = [model.weight, model.weight.grad, optimizer.state[model.weight]]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


class Skipping(TorchDispatchMode):
    """Simulates a device on which an in-place operator does nothing."""

    def __init__(self, operator):
        super().__init__()
        self.operator = operator

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        x = args[0][0] if func is self.operator and isinstance(args[0], list) else args[0] if args else None
        if func is self.operator and x.dtype == torch.bfloat16:
            return args[0] if func._schema.returns else None
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    "operator", [aten._fused_adamw_.default, aten._foreach_mul_.Tensor], ids=["the update", "clipping"]
)
def test_a_kernel_that_changes_nothing(operator):
    model = small().bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    with Skipping(operator):
        result = swept(model, X.bfloat16(), optimizer=optimizer)
    assert blamed(result) == [(operator._opname, "(optimizer)", "update")]


def decayed(weight, gradient, lr, decay):
    weight.sub_(lr * (gradient + decay * weight))


@torch.library.custom_op("swept::update_", mutates_args=["weight"])
def without_decay(weight: torch.Tensor, gradient: torch.Tensor, lr: float, decay: float) -> None:
    decayed(weight, gradient, lr, 0)


class Custom(torch.optim.Optimizer):
    def __init__(self, model, kernel, decay=0.01):
        super().__init__(model.parameters(), {"decay": decay})
        self.kernel = kernel

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.kernel(weight, weight.grad, 1e-5, self.defaults["decay"])


def test_weight_decay_that_a_small_learning_rate_would_hide():
    model, references = small(), {"swept.update_": decayed}
    assert swept(model, optimizer=Custom(model, without_decay, decay=0.0), references=references).ok
    result = swept(model, optimizer=Custom(model, without_decay), references=references)
    assert blamed(result) == [("update_", "(optimizer)", "update")] and result.replay().status == "fail"


def test_an_optimizer_may_read_main_grad_as_megatrons_does():
    model = small()
    model.weight.main_grad = torch.ones(16, 16)
    optimizer = Custom(model, lambda weight, _, *rest: decayed(weight, weight.main_grad, *rest))
    assert swept(model, optimizer=optimizer).ok and model.weight.main_grad.eq(1).all()


def test_an_update_outside_torch_is_no_pass_and_is_undone():
    model = small()
    result = swept(model, optimizer=Custom(model, lambda weight, *_: weight.detach().numpy().fill(0)))
    assert result.verdict.status == "inconclusive" and "no operator updates" in repr(result)
    assert torch.equal(model.weight, small().weight)
    with pytest.raises(nbpkg.Error, match="holds none of this model's parameters"):
        swept(net(), optimizer=Custom(model, decayed))
