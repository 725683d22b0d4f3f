"""Recompute, sharded models, and the flags on whatever cannot be counted."""

import inspect
import re
import sys
from functools import partial

import pytest
import torch
from torch import distributed, nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import nbpkg
from nbpkg.profiling.flops import FORMULAS, FlopCounter, may_do_matmuls
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.megatron import shims as megatron
from tests.profiling.counting import BACKWARD, FORWARD, count, flops, meta, trained

MATMUL = 2 * 4 * 4 * 4  # of two 4 × 4 matrices


def function_of(forward, backward):
    """`apply` of a Function of two tensors. It is bound before any counter runs, as it is in most libraries."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, left, right):
            ctx.save_for_backward(left, right)
            return forward(left.detach(), right.detach())

        @staticmethod
        def backward(ctx, gradient):
            left, right = (tensor.detach() for tensor in ctx.saved_tensors)
            return backward(gradient, right.T), backward(left.T, gradient)

    return Custom.apply


def megatrons_checkpoint(function, *args):
    return sys.modules["megatron.core.tensor_parallel"].checkpoint(function, False, *args)


@pytest.mark.parametrize(
    "wrap",
    [partial(checkpoint, use_reentrant=True), partial(checkpoint, use_reentrant=False), megatrons_checkpoint],
    ids=["reentrant", "non-reentrant", "megatron"],
)
def test_recompute(wrap):
    pytest.importorskip("nbpkg.runtime.megatron.gpt")  # imports Megatron
    weight, multiply = trained(4, 4), function_of(torch.mm, torch.mm)

    def block(hidden):
        with torch.no_grad():
            gate = hidden @ weight
        return multiply(multiply(hidden @ weight * gate, weight), weight).sin()

    with megatron.cuda_shims(CPU):
        counter = count(lambda: multiply(wrap(block, trained(4, 4)), weight))
    assert counter.flops == {FORWARD: 5 * MATMUL, BACKWARD: (8 + 4) * MATMUL}
    assert counter.recomputed == {BACKWARD: 4 * MATMUL}
    assert counter.uncounted == {}


def test_a_gradient_penalty_is_no_recompute():
    def penalty(hidden):
        with torch.enable_grad():
            return torch.autograd.grad((hidden @ trained(4, 4)).sin().sum(), hidden, create_graph=True)

    counter = count(lambda: penalty(trained(4, 4)))
    assert (counter.flops, counter.recomputed) == ({FORWARD: 2 * MATMUL, BACKWARD: 4 * MATMUL}, {})


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
@pytest.mark.parametrize("counter_is_inner", [False, True])
def test_a_rank_counts_its_own_share_beside_another_mode(counter_is_inner):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh, parallel
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if distributed.is_initialized():  # by a Megatron example, which starts anew when it is next needed
        sys.modules["megatron.core.parallel_state"].destroy_model_parallel()
        distributed.destroy_process_group()
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    try:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        width = 16 if counter_is_inner else 32  # DTensor works out each shape only once
        model = nn.Sequential(nn.Linear(8, width), nn.Linear(width, 8))
        plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
        fully_shard(parallel.parallelize_module(model, mesh["tensor"], plan), mesh=mesh["data"])
        counter = FlopCounter(model)
        outer, inner = (Passing(), counter.running()) if counter_is_inner else (counter.running(), Passing())
        with outer, inner:
            counter.mark(FORWARD)
            loss = model(trained(3, 8)).sum()
            counter.mark(BACKWARD)
            loss.backward()
    finally:
        distributed.destroy_process_group()
    share = 2 * (2 * 3 * 8 * width // 2)
    assert (counter.flops, counter.uncounted) == ({FORWARD: share, BACKWARD: 2 * share}, {})


@pytest.mark.parametrize(
    ("run", "name"),
    [
        (lambda: torch.cdist(torch.ones(3, 2), torch.ones(3, 2)), "aten::_cdist_forward"),
        (lambda: torch.linalg.inv(torch.eye(3)), "aten::linalg_inv_ex"),
        (lambda: torch.eye(3).to_sparse() @ torch.eye(3), "aten::mm"),
        (lambda: torch.eye(3).cfloat() @ torch.eye(3).cfloat(), "aten::mm"),
        (lambda: torch.conv_tbc(torch.ones(5, 2, 3), torch.ones(2, 3, 4), torch.ones(4)), "aten::conv_tbc"),
    ],
)
def test_operators_with_no_formula(run, name):
    counter = count(run)
    assert (counter.flops, counter.uncounted) == ({}, {FORWARD: {name}})


def test_the_fast_path_of_a_frozen_encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    counter = count(torch.no_grad()(lambda: layer(torch.ones(2, 3, 8))))
    assert counter.uncounted == {FORWARD: {"aten::_transformer_encoder_layer_fwd"}}


@pytest.mark.skipif(torch.__version__ < "2.10", reason="grouped matmuls need a GPU in this torch")
def test_a_formula_that_raises():
    unreadable = meta(2, dtype=torch.int32)
    counter = count(lambda: torch._grouped_mm(meta(32, 16), meta(2, 16, 16), unreadable))
    assert (counter.flops, counter.uncounted) == ({}, {FORWARD: {"aten::_grouped_mm"}})


def test_an_operator_of_another_library_even_with_a_familiar_name():
    with torch.library._scoped_library("elsewhere", "DEF") as library:
        library.define("mm(Tensor self, Tensor mat2) -> Tensor")
        library.impl("mm", torch.add, "CPU")
        counter = count(lambda: torch.ops.elsewhere.mm(torch.eye(3), torch.eye(3)))
    assert (counter.flops, counter.uncounted) == ({}, {FORWARD: {"elsewhere::mm"}})


def test_a_higher_order_operator():
    cond = torch.ops.higher_order.cond
    counter = count(lambda: cond(torch.tensor(True), torch.mm, torch.add, (torch.eye(3), torch.eye(3))))
    assert counter.uncounted == {FORWARD: {"higher_order::cond"}}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention():
    heads = torch.ones(1, 2, 16, 16)
    counter = count(lambda: flex_attention(heads, heads, heads))
    assert counter.uncounted == {FORWARD: {"higher_order::flex_attention"}}


def test_compiled_code_is_counted_as_it_was_written():
    square = torch.compile(lambda matrix: matrix @ matrix, backend="eager", fullgraph=True)
    assert flops(lambda: square(trained(4, 4))) == (MATMUL, 2 * MATMUL)


def test_no_operator_of_aten_escapes():
    """Uses two sources that are independent of our list: the names of arguments, and torch's own decompositions."""
    multiplies = re.compile(
        r"(torch|aten)\.(matmul|b?mm|mv|dot|addmm|conv\w*d|convolution)\(|\w @ \w|F\.linear\("
    )
    operands = {"mat1", "mat2", "batch1", "query", "w_ih", "A", "LU", "tau", "qkv_weight", "weight_stride0"}
    expected = set()
    for schema in torch._C._jit_get_all_schemas():
        names = {argument.name for argument in schema.arguments}
        if names & operands or {"weight", "stride", "padding"} <= names:
            expected.add(schema.name)
    for operator, decomposition in torch._decomp.decomposition_table.items():
        function = inspect.unwrap(decomposition)
        source = inspect.getsource(function) if inspect.isfunction(function) else ""
        if hasattr(operator, "_schema") and multiplies.search(source):
            expected.add(operator._schema.name)
    expected = {name.removesuffix("_") for name in expected if name.startswith("aten::")}
    assert len(expected) > 100
    assert {name for name in expected if name not in FORMULAS and not may_do_matmuls(name)} == {
        "aten::_fused_sdp_choice",  # only chooses a kernel
        "aten::_cudnn_rnn_flatten_weight",
        "aten::_nested_tensor_softmax_with_shape",
        "aten::linalg_diagonal",
    }


def test_no_elementwise_operator_or_view_needs_a_formula():
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::"):
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if operator.is_view or torch.Tag.pointwise in operator.tags:
                assert not may_do_matmuls(f"aten::{packet}"), name


def opaque_matmul(allocate, left, right):
    """Fills memory behind the dispatcher's back, as a C++ extension does."""
    result = allocate(4, 4)
    with torch.utils._python_dispatch._disable_current_modes():
        torch.mm(left, right, out=result)
    return result


def opaque_allocation(*shape):
    with torch.utils._python_dispatch._disable_current_modes():
        return torch.empty(shape)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda left, right: torch.tensor(left.numpy() @ right.numpy()) * 1,
        partial(opaque_matmul, torch.empty),
        partial(opaque_matmul, torch.zeros),
        partial(opaque_matmul, opaque_allocation),
        lambda left, right: opaque_matmul(torch.empty, left, right).T.contiguous(),
        lambda left, right: opaque_matmul(torch.empty, left, right).mul_(2),
    ],
    ids=["numpy", "empty", "zeros", "own allocator", "then copied", "then scaled"],
)
def test_a_function_whose_kernel_bypasses_the_dispatcher(kernel):
    for forward, backward, label in [(kernel, torch.mm, FORWARD), (torch.mm, kernel, BACKWARD)]:
        multiply = function_of(forward, backward)
        assert count(partial(multiply, trained(4, 4), trained(4, 4))).uncounted == {label: {"Custom"}}


@pytest.mark.parametrize(
    "kernel",
    [
        lambda left, right: torch.mm(left, right, out=torch.empty(4, 4)),
        lambda left, right: torch.empty(4, 4).copy_(left @ right),
        lambda left, right: torch.empty(4, 4).fill_(0).addmm_(left, right),
        lambda left, right: torch.addmm(torch.empty(4, 4), left, right, beta=0),
        lambda left, right: torch.zeros_like(left @ right),
        lambda left, right: nn.functional.dropout(left @ right),
    ],
)
def test_a_function_made_of_operators_is_not_flagged(kernel):
    multiply = function_of(kernel, kernel)
    assert flops(lambda: multiply(trained(4, 4), trained(4, 4))) == (MATMUL, 2 * MATMUL)


def test_a_function_that_launches_triton():
    class Kernel(pytest.importorskip("triton.runtime.jit").KernelInterface):
        def run(self, *args, **kwargs):
            pass

    def launch(left, right):
        Kernel()[(1,)](left, right)
        return left + right

    multiply = function_of(launch, torch.mm)
    assert count(lambda: multiply(trained(4, 4), trained(4, 4))).uncounted == {FORWARD: {"Custom"}}


@pytest.mark.parametrize("name", ["llama", "qwen3-moe", "gpt2", "bert", "t5", "vit", "hiera", "megatron-gpt"])
def test_the_examples_have_no_flags(name):
    size = {} if name in ("vit", "hiera") else {"seq_length": 8}
    model, inputs = nbpkg.example(name, micro_batch=1, **size)
    with megatron.cuda_shims(CPU):
        forward, backward = flops(lambda: model(**inputs), model)
    assert 1.5 * forward < backward < 2.5 * forward


def test_torch_is_left_as_it_was_after_an_error():
    owners = [torch.Tensor, torch.enable_grad, *torch.autograd.Function.__mro__]
    owners.append(torch.autograd.function.BackwardCFunction)
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        count(lambda: function_of(torch.mm, torch.mm)(trained(2, 3), trained(2, 3)))
    assert [dict(vars(owner)) for owner in owners] == before
