"""A new torch or Megatron that changes a private name gets an error, and never a wrong figure."""

import ast
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import nbpkg
from nbpkg.runtime import private

PACKAGE = Path(nbpkg.__file__).parent


def dotted_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and "(" not in ast.unparse(node):
            yield ast.unparse(node)


def is_private(name):
    first, *rest = name.split(".")
    ours = ("torch", "megatron", "distributed", "nn", "Tensor", "parallel_state")
    if name.startswith("torch.ops."):  # operators go by the dispatcher's own names
        return False
    return first in ours and any(part.startswith("_") and not part.endswith("__") for part in rest)


def test_one_file_imports_them_all():
    files = [
        file
        for file in PACKAGE.rglob("*.py")
        if any(map(is_private, dotted_names(ast.parse(file.read_text()))))
    ]
    assert files == [PACKAGE / "runtime" / "private.py"]


@pytest.mark.parametrize(
    ("owner", "name", "changed", "message"),
    [
        (private, "next_node_number", lambda: 0, "sequence numbers"),
        (private, "node_number", lambda node: -node._sequence_nr(), "sequence numbers"),
        (nn.Module, "__call__", lambda self, *args: self.forward(*args), "_call_impl"),
        (private, "is_forward_grad_enabled", lambda: True, "checkpoint"),
        (private, "backward_task", lambda: -1, "checkpoint"),
        (nn.functional, "linear", lambda x, weight: x * weight, "count FLOPs"),
    ],
)
def test_a_changed_torch_is_refused(owner, name, changed, message, monkeypatch):
    assert private.torch_problems() == []
    private.check_torch.cache_clear()
    monkeypatch.setattr(owner, name, changed)
    with pytest.raises(nbpkg.Error, match=f"torch .* has changed .*{message}"):
        nbpkg.profile(nn.Linear(2, 2), torch.ones(2))


def test_a_profiler_that_reports_no_memory_is_not_believed(monkeypatch):
    stop = private.stop_recording_memory
    monkeypatch.setattr(
        private, "stop_recording_memory", lambda: [e for e in stop() if e.name() != "[memory]"]
    )
    with pytest.raises(nbpkg.Error, match="reports no allocations"):
        nbpkg.profile(nn.Linear(2, 2), torch.ones(2))


def test_flops_do_not_depend_on_torchs_registry(monkeypatch):
    monkeypatch.setattr("torch.utils.flop_counter.flop_registry", {})
    assert nbpkg.profile(nn.Linear(3, 2), torch.ones(5, 3), repeats=1).table.forward_flops.sum() == 60


def test_a_megatron_without_a_patched_name_is_refused(monkeypatch):
    model, inputs = nbpkg.example("megatron-gpt", num_layers=1, hidden_size=32, seq_length=8)
    assert private.megatron_problems() == []
    monkeypatch.delattr(sys.modules["megatron.core.tensor_parallel.random"], "_set_cuda_rng_state")
    with pytest.raises(nbpkg.Error, match="no longer has `_set_cuda_rng_state`"):
        nbpkg.profile(model, inputs)
    assert len(private.megatron_problems()) == 1 and torch.cuda.current_device.__module__ == "torch.cuda"
