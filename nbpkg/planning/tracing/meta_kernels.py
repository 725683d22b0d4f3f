"""Counts what tensors on the meta device allocate, compute and move, with stubs for a card's fused kernels."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbpkg.planning.tracing.trace import PassTrace
from nbpkg.planning.workload import Workload
from nbpkg.profiling.flops import flops_of
from nbpkg.profiling.formulas import attention_flops
from nbpkg.runtime.meters import Meter
from nbpkg.runtime.private import TorchDispatchMode, tree_leaves

_COLLECTIVES = {"allreduce": "all_reduce", "allgather": "all_gather", "reduce_scatter": "reduce_scatter"}


class MetaTensorTracker(Meter, TorchDispatchMode):
    """Follows each meta storage from its allocation until it is freed, and fills a PassTrace for each label."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self.passes: dict[Any, PassTrace] = defaultdict(PassTrace)
        self.allocated = 0
        self._seen = weakref.WeakSet[torch.UntypedStorage]()

    @contextmanager
    def running(self) -> Iterator[None]:
        self.passes.clear()
        with self:
            yield

    def count_kernel(self, *accessed: Tensor, attention_flops: int = 0) -> None:
        """Counts one fused kernel, which the dispatcher does not see, and the tensors that it reads or writes."""
        work = self.passes[self.label]
        work.operators += 1
        work.moved += sum(tensor.nbytes for tensor in accessed)
        work.attention_flops += attention_flops

    def _allocate(self, size: int) -> None:
        work = self.passes[self.label]
        self.allocated += size
        work.net += size
        work.peak = max(work.peak, work.net)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.is_view:
            return result
        inputs, outputs = _meta_tensors(args), _meta_tensors(result)
        self._seen.update(tensor.untyped_storage() for tensor in inputs)
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if storage not in self._seen:
                self._seen.add(storage)
                self._allocate(storage.nbytes())
                weakref.finalize(storage, self._allocate, -storage.nbytes())
        self.count_operator(func, args, kwargs, result, inputs, outputs)
        return result

    def count_operator(
        self, func: Any, args: Any, kwargs: Any, result: Any, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        work, name = self.passes[self.label], func.__name__
        if func.namespace == "c10d":
            kind = next(kind for word, kind in _COLLECTIVES.items() if word in name)
            work.collectives.append((kind, max(tensor.nbytes for tensor in inputs)))
        elif (outputs or name.startswith("_foreach")) and "empty" not in name and "_unsafe_view" not in name:
            flops = flops_of(func, args, kwargs, result)
            work.operators += 1
            work.flops += flops
            if not flops:
                work.moved += _moved_bytes(name, inputs, outputs)


def _meta_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_meta]


def _moved_bytes(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    if name.startswith(("index.", "embedding.")):  # these read only the rows that they return
        return 2 * outputs[0].nbytes
    if name.startswith("index_put_"):
        return 2 * sum(tensor.nbytes for tensor in inputs[1:])
    return sum(tensor.nbytes for tensor in inputs + outputs)


class _RowWise(torch.autograd.Function):
    """A kernel that reads its inputs once, and returns `width` values for each row of the first."""

    @staticmethod
    def forward(ctx: Any, tracker: MetaTensorTracker, width: int, saves: bool, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs if saves else ())
        ctx.tracker, ctx.shapes = tracker, [each.shape if each.requires_grad else None for each in inputs]
        output = inputs[0].new_empty(*inputs[0].shape[:-1], width)
        tracker.count_kernel(*inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        gradients = [shape and gradient.new_empty(shape) for shape in ctx.shapes]
        written = [each for each in gradients if each is not None]
        ctx.tracker.count_kernel(gradient, *ctx.saved_tensors, *written)
        return None, None, None, *gradients


class FlashAttention(torch.autograd.Function):
    """Saves its inputs, its output, and `stats` float32 softmax statistics for each query."""

    @staticmethod
    def forward(
        ctx: Any, tracker: MetaTensorTracker, stats: int, sequence_first: bool, *qkv: Tensor
    ) -> Tensor:
        query, key, value, *_mask = qkv
        batch, heads, length, _ = query.shape
        if sequence_first:
            output = query.new_empty(length, batch, heads, value.shape[-1]).permute(1, 2, 0, 3)
        else:
            output = query.new_empty(batch, length, heads, value.shape[-1]).transpose(1, 2)
        ctx.save_for_backward(*qkv, output, query.new_empty(batch, heads, length, stats, dtype=torch.float32))
        ctx.tracker = tracker
        tracker.count_kernel(attention_flops=attention_flops(query, key, value, backward=False))
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:  # type: ignore[override]
        query, key, value, *_rest = ctx.saved_tensors
        ctx.tracker.count_kernel(attention_flops=attention_flops(query, key, value, backward=True))
        return None, None, None, *map(torch.empty_like, (query, key, value)), None


class _InPlaceCrossEntropy(torch.autograd.Function):
    """Transformer Engine's loss, which overwrites the logits with their gradient."""

    @staticmethod
    def forward(ctx: Any, tracker: MetaTensorTracker, logits: Tensor) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.tracker = tracker
        tracker.count_kernel(logits, logits, logits)
        return logits.new_empty(logits.shape[:-1], dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:  # type: ignore[override]
        (logits,) = ctx.saved_tensors
        ctx.tracker.count_kernel(logits, logits)
        return None, logits


def meta_kernels(
    workload: Workload, tracker: MetaTensorTracker, on_cpu: bool
) -> dict[str, Callable[..., Any]]:
    """Returns stubs for `model.replace_kernels`, which save, allocate and access what the real kernels do.

    With `on_cpu`, there are only those of attention and the loss.
    """
    on_ascend, row_wise = workload.kernels == "mindspeed", partial(_RowWise.apply, tracker)

    def attention(module: Any, *qkv: Tensor, scale: float) -> Tensor:
        output = FlashAttention.apply(tracker, 16 if on_ascend else 1, True, *map(module.to_bhsd, qkv))
        return output.permute(2, 0, 1, 3)

    def rms_norm(module: nn.RMSNorm, hidden: Tensor) -> Tensor:
        if workload.fused_norm:
            return row_wise(hidden.shape[-1], True, hidden, module.weight)
        upcast = hidden.float()
        return (upcast * upcast.pow(2).mean(-1, keepdim=True).rsqrt()).type_as(hidden) * module.weight

    def glu(hidden: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
        hidden = hidden if bias is None else hidden + bias
        if workload.fused_activation:
            return row_wise(hidden.shape[-1] // 2, True, hidden)
        gate, values = hidden.chunk(2, -1)
        return functional.silu(gate) * values

    def dropout(hidden: Tensor, p: float = 0.5, *_: Any, **__: Any) -> Tensor:
        return torch.native_dropout(hidden, p, True)[0] if p else hidden

    def rotary(heads: Tensor, angles: Tensor, *_: Any, **__: Any) -> Tensor:
        width, head_size = angles.shape[-1], heads.shape[-1]
        if not on_ascend:  # Transformer Engine's saves no activation
            return row_wise(head_size, False, heads)
        # npu_rotary_mul saves its input and its tables. The mcore model copies both that input and the result.
        if workload.legacy and width == head_size:
            return row_wise(width, True, heads, angles.cos(), angles.sin())
        rotated, rest = heads.split([width, head_size - width], -1)
        tables = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
        return torch.cat([row_wise(width, True, rotated.contiguous(), *tables), rest], -1)

    kernels: dict[str, Callable[..., Any]] = {"attention": attention}
    if not on_cpu:
        kernels |= {"rms_norm": rms_norm, "swiglu": glu, "geglu": glu, "dropout": dropout}
    if workload.fused_rotary and not on_cpu:
        kernels["rotary"] = rotary
    if workload.fused_loss:
        kernels["loss"] = lambda _, labels, logits: _InPlaceCrossEntropy.apply(tracker, logits)
    return kernels
