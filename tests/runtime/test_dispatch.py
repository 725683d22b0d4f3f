"""An operator's arguments, and the tensors in a value."""

from collections import UserDict, namedtuple
from dataclasses import make_dataclass

import torch

from nbpkg.runtime import dispatch

aten = torch.ops.aten
A, B, C = torch.zeros(1), torch.ones(1), torch.ones(2)


def ids(tensors):
    return list(map(id, tensors))


def test_arguments_are_named_and_defaults_filled_in():
    assert dispatch.arguments_by_name(aten.add.Tensor, (1, 2), None) == {"self": 1, "other": 2, "alpha": 1}
    assert dispatch.arguments_by_name(aten.add.Tensor, (1, 2), {"alpha": 3})["alpha"] == 3


def test_written_tensors_may_be_positional_keywords_or_lists():
    assert dispatch.written_tensors(aten.add.Tensor, (A, B), {}) == []
    assert ids(dispatch.written_tensors(aten.add_.Tensor, (A, B), {})) == ids([A])
    assert ids(dispatch.written_tensors(aten.add.out, (A, B), {"out": C})) == ids([C])
    assert ids(dispatch.written_tensors(aten._foreach_add_.Scalar, ([A, B], 1), {})) == ids([A, B])


def test_tensors_are_found_in_order_in_any_nesting():
    pair, record = namedtuple("Pair", "x y"), make_dataclass("Record", ["x"])
    value = [pair(A, {"k": record(UserDict(k=(B, "text")))}), None, torch.float32, torch.Size([2]), C]
    assert ids(dispatch.tensors_in(value)) == ids([A, B, C])
