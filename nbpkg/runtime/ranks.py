"""Being one of several processes, under torchrun or `nbpkg.launch`."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from nbpkg.errors import Error, describe
from nbpkg.runtime.devices import backend, choose_device

BACKENDS = {"npu": "cpu:gloo,npu:hccl", "cuda": "cpu:gloo,cuda:nccl", "cpu": "gloo"}
# A rank that dies closes its connections, which the others notice at once. So patience costs nothing.
_PATIENCE = timedelta(days=1)
_side: list[Any] = []  # a group on the hosts, which cannot get mixed up with a model's own collectives
# Freeing a gloo group waits for its threads with the GIL held, while in torch 2.7 they need the GIL to drop their
# last tensors. So a group that has just been used stays here.
_retired: list[Any] = []


@contextmanager
def joined(wanted: str | None) -> Iterator[torch.device]:
    """Yields this rank's device. With no launcher, it is the only rank."""
    device = choose_device(wanted)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "MASTER_ADDR" not in os.environ:
        yield device
        return
    if device.type != "cpu":
        device = choose_device(f"{device.type}:{os.environ.get('LOCAL_RANK', 0)}")
        backend(device).set_device(device)
    distributed.init_process_group(BACKENDS[device.type])
    _side.append(distributed.new_group(backend="gloo", timeout=_PATIENCE))
    try:
        yield device
        gather(None)
        time.sleep(0.25)  # lets gloo's threads drop those tensors, which aborts a Python that is exiting
    finally:
        _retired.append(_side.pop())
    distributed.destroy_process_group()


def count() -> int:
    return distributed.get_world_size() if _side else 1


def index() -> int:
    return distributed.get_rank() if _side else 0


def gather(value: Any) -> list[Any]:
    """Every rank's value, on every rank."""
    values = [value] * count()
    try:
        if _side:
            distributed.all_gather_object(values, value, _side[0])
    except RuntimeError as error:
        raise Error(f"Rank {index()} lost touch with another rank: {describe(error)[:200]}") from error
    return values
