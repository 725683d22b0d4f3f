"""Being one of several processes: in a job of nbpkg's own, or in the user's."""

import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from nbpkg.errors import Error, describe
from nbpkg.runtime.devices import backend, choose_device
from nbpkg.runtime.rank_group import RankGroup

BACKENDS = {"npu": "cpu:gloo,npu:hccl", "cuda": "cpu:gloo,cuda:nccl", "cpu": "gloo"}
# A rank that dies closes its connections, which the others notice at once. So patience costs nothing.
_PATIENCE = timedelta(days=1)
_side: list[Any] = []  # a group on the hosts, which cannot get mixed up with a model's own collectives
# Freeing a gloo group waits for its threads with the GIL held, while in torch 2.7 they need the GIL to drop their
# last tensors. So a group that has just been used stays here.
_retired: list[Any] = []
_company: list[RankGroup] = []  # the ranks that share the model which is lent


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
    """Returns every rank's value, on every rank. Inside `together`, it must be one that JSON can hold."""
    if _company:
        return _company[-1].gather(value)
    values = [value] * count()
    try:
        if _side:
            distributed.all_gather_object(values, value, _side[0])
    except RuntimeError as error:
        raise Error(f"Rank {index()} lost touch with another rank: {describe(error)[:200]}") from error
    return values


@contextmanager
def together(members: list[int]) -> Iterator[None]:
    """Has these ranks, or in a job of our own all of them, work in step and fail as one."""
    members = list(range(count())) if _side else members
    if len(members) < 2 or _company:
        yield
        return
    _company.append(RankGroup(members))
    try:
        with failing_as_one():
            yield
    finally:
        _company.pop()


def failing_as_one() -> AbstractContextManager[None]:
    """Returns a scope in which an error on one rank is raised on all that work together."""
    return _company[-1].failing_as_one() if _company else nullcontext()


def check_in() -> None:
    """Waits for the ranks that work together, and raises if one of them has failed."""
    if _company:
        gather(None)


def has_other_ranks() -> bool:
    """Returns whether the job has ranks that cannot be asked, though a step may communicate with them.

    Then nothing that can differ between ranks, such as a time, may decide how many steps are taken.
    """
    if not (distributed.is_available() and distributed.is_initialized()):
        return False
    return distributed.get_world_size() > (len(_company[-1].members) if _company else 1)


def is_alone() -> bool:
    return not _company and not has_other_ranks()


def is_known_to_all(error: BaseException) -> bool:
    """Returns whether `error` came from another rank, or has been told to the others."""
    return bool(_company) and _company[-1].known is error
