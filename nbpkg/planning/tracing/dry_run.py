"""The process that runs Megatron's blocks on the meta device, for `traces.trace_all`."""

import json
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from itertools import groupby
from typing import Any

from nbpkg.runtime.megatron.gpt import parallel_state  # isort: split

import torch
from torch import Tensor, distributed
from torch.nn import functional

from nbpkg.planning.tracing import model
from nbpkg.planning.tracing.traces import Pass, Shard
from nbpkg.planning.workload import Workload
from nbpkg.profiling.flops import flops_of
from nbpkg.profiling.formulas import attention_flops
from nbpkg.runtime import private
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.megatron import stand_in as megatron
from nbpkg.runtime.meters import Meter
from nbpkg.runtime.private import TorchDispatchMode, tree_leaves
from nbpkg.stepping.batch import Batch
from nbpkg.stepping.calls import intercepted
from nbpkg.stepping.loan import Loan
from nbpkg.stepping.step import Mark, Step

META = torch.device("meta")
_COLLECTIVES = {"allreduce": "all_reduce", "allgather": "all_gather", "reduce_scatter": "reduce_scatter"}


class _Ledger(Meter, TorchDispatchMode):
    """Stands in for a card's allocator, and counts the work on the way."""

    current: "_Ledger"

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self.passes: dict[Any, Pass] = defaultdict(Pass)
        self.held, self._seen = 0, weakref.WeakSet[Any]()
        _Ledger.current = self

    @contextmanager
    def running(self) -> Iterator[None]:
        self.passes.clear()
        with self:
            yield

    def _change(self, size: int) -> None:
        now = self.passes[self.label]
        self.held, now.net = self.held + size, now.net + size
        now.peak = max(now.peak, now.net)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, now, name = func(*args, **kwargs or {}), self.passes[self.label], func.__name__
        if func.is_view or name.startswith("_unsafe_view"):
            return result
        given, made = (
            [x for x in tree_leaves(side) if isinstance(x, Tensor) and x.is_meta] for side in (args, result)
        )
        self._seen.update(tensor.untyped_storage() for tensor in given)
        for storage in (tensor.untyped_storage() for tensor in made):
            if storage not in self._seen:
                self._seen.add(storage)
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        if func.namespace == "c10d":
            kind = next(kind for word, kind in _COLLECTIVES.items() if word in name)
            now.collectives.append((kind, max(tensor.nbytes for tensor in given)))
        elif made and "empty" not in name:
            flops = flops_of(func, args, kwargs or {}, result)
            now.operators, now.flops = now.operators + 1, now.flops + flops
            now.moved += 0 if flops else sum(tensor.nbytes for tensor in given + made)
        return result


class _Fused(torch.autograd.Function):
    """A kernel that keeps its inputs and a float32 for each row, and allocates only its results."""

    @staticmethod
    def forward(ctx: Any, attention: bool, *inputs: Tensor) -> Tensor:
        rows = inputs[0].shape[:-1]
        output = inputs[0].new_empty(*rows, inputs[-1].shape[-1])
        if attention:  # laid out as the query is, and kept too
            output = inputs[0].new_empty(rows[2], *rows[:2], inputs[-1].shape[-1]).permute(1, 2, 0, 3)
        ctx.save_for_backward(*inputs, output.new_empty(rows, dtype=torch.float32), *[output] * attention)
        ctx.attention, ctx.count = attention, len(inputs)
        _Fused.charge(attention, inputs, backward=False)
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:  # type: ignore[override]
        inputs = ctx.saved_tensors[: ctx.count]
        _Fused.charge(ctx.attention, inputs, backward=True)
        return None, *map(torch.empty_like, inputs)

    @staticmethod
    def charge(attention: bool, inputs: Any, backward: bool) -> None:
        now = _Ledger.current.passes[_Ledger.current.label]
        flops = attention_flops(*inputs, backward=backward) if attention else 0  # type: ignore[misc]
        now.flops, now.masked_flops, now.operators = (
            now.flops + flops,
            now.masked_flops + flops // 2,
            now.operators + 1,
        )
        now.moved += (2 + backward) * inputs[0].nbytes * (not attention)


def _use_a_cards_kernels(workload: Workload, on_cpu: bool) -> None:
    patched: Any = functional
    patched.scaled_dot_product_attention = lambda q, k, v, **_: _Fused.apply(True, q, k, v)
    if not on_cpu:
        patched.dropout = lambda x, p=0.5, *_, **__: torch.native_dropout(x, p, True)[0] if p else x
        if workload.fused_norm:
            patched.rms_norm = lambda x, _, weight, *__: _Fused.apply(False, x, weight)


def _trace(workload: Workload, gpt: Any, micro_batch: int) -> Any:
    kinds = list(dict.fromkeys(workload.kinds))
    layers = dict(zip(kinds, gpt.decoder.layers, strict=True))

    def chain(batch: Batch, mark: Mark) -> Any:
        def around(kind: str, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            mark(kind)
            output = run(*args, **kwargs)
            if kind == kinds[-1]:
                mark("head")
            return output

        mark("embedding")
        with intercepted(layers, around):
            return batch.give_to(gpt)

    with META:
        inputs = model.batch(workload, micro_batch)
    ledger, step = _Ledger(), Step(Loan(gpt, CPU), Batch(kwargs=inputs), None)
    with megatron.own_scratch_space(gpt):
        step.run(chain, ledger)  # this one fills the scratch buffers and the tables
        persistent = ledger.held + sum(each.nbytes for each in inputs.values() if each is not None)
        step.run(chain, ledger)
        owners = {"embedding": [gpt.embedding], **{kind: [layer] for kind, layer in layers.items()}}
        blocks = {}
        for name, modules in (owners | {"head": [gpt.decoder.final_layernorm, gpt.output_layer]}).items():
            sizes = [
                (".expert." in key, p.numel()) for module in modules for key, p in module.named_parameters()
            ]
            counts = [sum(size for expert, size in sizes if expert == wanted) for wanted in (False, True)]
            blocks[name] = [asdict(ledger.passes[name, way]) for way in ("forward", "backward")] + counts  # type: ignore[operator]
    return blocks, persistent


def _traces(workload: Workload, shards: list[Shard]) -> Iterator[tuple[Shard, Any]]:
    for tp, same_tp in groupby(sorted(shards), lambda shard: shard.tp):
        distributed.init_process_group(
            "cpu:fake,meta:fake", store=private.fake_store(), rank=0, world_size=tp
        )
        parallel_state.initialize_model_parallel(tp, create_gloo_process_groups=False)
        for shard in same_tp:
            options = {
                "tensor_model_parallel_size": tp,
                "sequence_parallel": shard.sp,
                "perform_initialization": False,
            }
            with META:
                gpt = model.build(
                    workload,
                    list(dict.fromkeys(workload.kinds)),
                    **options,
                    **model.RECOMPUTE[shard.recompute],
                )
            for parameter in gpt.parameters():  # Megatron adds each gradient to its buffer, and drops it
                parameter.register_post_accumulate_grad_hook(lambda each: setattr(each, "grad", None))
            yield shard, _trace(workload, gpt, shard.micro_batch)
        parallel_state.destroy_model_parallel()
        distributed.destroy_process_group()


def main() -> None:
    fields, asked, on_cpu = json.load(sys.stdin)
    workload, shards = replace(Workload(**fields), tied=False), [Shard(*each) for each in asked]
    _use_a_cards_kernels(workload, on_cpu)
    with megatron.standing_in_for_cuda(META):
        found = dict(_traces(workload, shards))
    print(json.dumps([found[shard] for shard in shards]))


if __name__ == "__main__":
    main()
