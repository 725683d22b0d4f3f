"""The process that runs Megatron's blocks on the meta device, for `traces.trace_all`."""

import json
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from itertools import groupby
from typing import Any

from nbpkg.runtime.megatron.gpt import parallel_state  # isort: split

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from nbpkg.planning.tracing import model
from nbpkg.planning.tracing.traces import Pass, Shard, ShardTrace, TracedBlock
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


def _meta_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_meta]


class _Ledger(Meter, TorchDispatchMode):
    """Stands in for a card's allocator, and counts the work on the way."""

    current: "_Ledger"

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self.passes: dict[Any, Pass] = defaultdict(Pass)
        self.held = 0
        self._seen = weakref.WeakSet[torch.UntypedStorage]()
        _Ledger.current = self

    @contextmanager
    def running(self) -> Iterator[None]:
        self.passes.clear()
        with self:
            yield

    @property
    def current_pass(self) -> Pass:
        return self.passes[self.label]

    def _change(self, size: int) -> None:
        work = self.current_pass
        self.held += size
        work.net += size
        work.peak = max(work.peak, work.net)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        work, name = self.current_pass, func.__name__
        if func.is_view or name.startswith("_unsafe_view"):
            return result
        given, made = _meta_tensors(args), _meta_tensors(result)
        self._seen.update(tensor.untyped_storage() for tensor in given)
        for storage in (tensor.untyped_storage() for tensor in made):
            if storage not in self._seen:
                self._seen.add(storage)
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        if func.namespace == "c10d":
            kind = next(kind for word, kind in _COLLECTIVES.items() if word in name)
            work.collectives.append((kind, max(tensor.nbytes for tensor in given)))
        elif made and "empty" not in name:
            flops = flops_of(func, args, kwargs, result)
            work.operators += 1
            work.flops += flops
            if not flops:
                work.moved += sum(tensor.nbytes for tensor in given + made)
        return result


class _Fused(torch.autograd.Function):
    """A kernel that keeps its inputs and a float32 for each row, and allocates only its results."""

    @staticmethod
    def forward(ctx: Any, attention: bool, *inputs: Tensor) -> Tensor:
        rows = inputs[0].shape[:-1]
        output = inputs[0].new_empty(*rows, inputs[-1].shape[-1])
        if attention:  # laid out as the query is, and kept too
            output = inputs[0].new_empty(rows[2], *rows[:2], inputs[-1].shape[-1]).permute(1, 2, 0, 3)
        kept = [*inputs, output.new_empty(rows, dtype=torch.float32)]
        if attention:
            kept.append(output)
        ctx.save_for_backward(*kept)
        ctx.attention, ctx.count = attention, len(inputs)
        _Fused.charge(attention, inputs, backward=False)
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:  # type: ignore[override]
        inputs = ctx.saved_tensors[: ctx.count]
        _Fused.charge(ctx.attention, inputs, backward=True)
        return None, *map(torch.empty_like, inputs)

    @staticmethod
    def charge(attention: bool, inputs: Sequence[Tensor], backward: bool) -> None:
        """Adds the work of flash attention, or else of a norm, to the current pass."""
        work = _Ledger.current.current_pass
        work.operators += 1
        if attention:
            query, key, value = inputs
            flops = attention_flops(query, key, value, backward=backward)
            work.flops += flops
            work.masked_flops += flops // 2
        else:
            tensors_moved = 3 if backward else 2
            work.moved += tensors_moved * inputs[0].nbytes


def _flash_attention(query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Tensor:
    return _Fused.apply(True, query, key, value)


def _fused_rms_norm(hidden: Tensor, shape: Sequence[int], weight: Tensor, *_: Any) -> Tensor:
    return _Fused.apply(False, hidden, weight)


def _fused_dropout(hidden: Tensor, p: float = 0.5, *_: Any, **__: Any) -> Tensor:
    return torch.native_dropout(hidden, p, True)[0] if p else hidden


def _use_a_cards_kernels(workload: Workload, on_cpu: bool) -> None:
    patched: Any = functional
    patched.scaled_dot_product_attention = _flash_attention
    if not on_cpu:
        patched.dropout = _fused_dropout
        if workload.fused_norm:
            patched.rms_norm = _fused_rms_norm


def _traced_block(ledger: _Ledger, kind: str, modules: list[nn.Module]) -> TracedBlock:
    # The passes are copied, since the ledger goes on counting as tensors are freed.
    forward, backward = (replace(ledger.passes[kind, way]) for way in ("forward", "backward"))
    block = TracedBlock(forward, backward, params=0, expert_params=0)
    for module in modules:
        for name, parameter in module.named_parameters():
            if ".expert." in name:
                block.expert_params += parameter.numel()
            else:
                block.params += parameter.numel()
    return block


def _trace(workload: Workload, gpt: Any, micro_batch: int) -> ShardTrace:
    kinds = workload.distinct_kinds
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
        owners = {
            "embedding": [gpt.embedding],
            **{kind: [layer] for kind, layer in layers.items()},
            "head": [gpt.decoder.final_layernorm, gpt.output_layer],
        }
        blocks = {kind: _traced_block(ledger, kind, modules) for kind, modules in owners.items()}
    return ShardTrace(blocks, persistent)


def _traces(workload: Workload, shards: list[Shard]) -> Iterator[tuple[Shard, ShardTrace]]:
    for tp, same_tp in groupby(sorted(shards), lambda shard: shard.tp):
        distributed.init_process_group(
            "cpu:fake,meta:fake", store=private.fake_store(), rank=0, world_size=tp
        )
        parallel_state.initialize_model_parallel(tp, create_gloo_process_groups=False)
        for shard in same_tp:
            with META:
                gpt = model.build(
                    workload,
                    workload.distinct_kinds,
                    tensor_model_parallel_size=tp,
                    sequence_parallel=shard.sp,
                    perform_initialization=False,
                    **model.RECOMPUTE[shard.recompute],
                )
            for parameter in gpt.parameters():  # Megatron adds each gradient to its buffer, and drops it
                parameter.register_post_accumulate_grad_hook(lambda each: setattr(each, "grad", None))
            yield shard, _trace(workload, gpt, shard.micro_batch)
        parallel_state.destroy_model_parallel()
        distributed.destroy_process_group()


def main() -> None:
    """Reads a question from standard input, and prints the trace of each of its shards, both as JSON."""
    question = json.load(sys.stdin)
    workload = replace(Workload(**question["workload"]), tied=False)
    shards = [Shard(*each) for each in question["shards"]]
    _use_a_cards_kernels(workload, question["on_cpu"])
    with megatron.standing_in_for_cuda(META):
        found = dict(_traces(workload, shards))
    print(json.dumps([asdict(found[shard]) for shard in shards]))


if __name__ == "__main__":
    main()
