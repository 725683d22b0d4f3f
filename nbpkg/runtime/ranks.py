"""All-gather, barrier and shared errors across ranks, in a job that nbpkg starts or in the user's."""

import json
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import xxhash
from torch import distributed

from nbpkg.errors import Error, describe
from nbpkg.runtime import private
from nbpkg.runtime.devices import backend, choose_device, is_out_of_memory

BACKENDS = {"npu": "cpu:gloo,npu:hccl", "cuda": "cpu:gloo,cuda:nccl", "cpu": "gloo"}
JOIN_TIMEOUT_S = 60.0
_STEP_TIMEOUT_S = 1800.0  # torch's default for a collective
_FAILURES = {"error": Error, "interrupt": KeyboardInterrupt, "oom": torch.OutOfMemoryError}  # worst first

_side: list[Any] = []  # in our own job, a gloo group that is separate from the model's collectives
# Freeing a gloo group joins its threads with the GIL held, while in torch 2.7 they need the GIL to drop their last
# tensors. So a group is never freed.
_retired: list[Any] = []
_group: "_RankGroup | None" = None  # the ranks that share the model of the open session
_rounds: Counter[str] = Counter()  # how many all-gathers each set of ranks has completed


@contextmanager
def init_job(wanted: str | None) -> Iterator[torch.device]:
    """Joins the job that a launcher started, if there is one, and yields this rank's device."""
    device = choose_device(wanted)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "MASTER_ADDR" not in os.environ:
        yield device
        return
    if device.type != "cpu":
        device = choose_device(f"{device.type}:{os.environ.get('LOCAL_RANK', 0)}")
        backend(device).set_device(device)
    distributed.init_process_group(BACKENDS[device.type])
    # A rank that dies closes its connections, which the others notice at once, so a long timeout is harmless.
    _side.append(distributed.new_group(backend="gloo", timeout=timedelta(days=1)))
    try:
        yield device
        all_gather(None)
        time.sleep(0.25)  # lets gloo's threads drop those tensors, which would abort an exiting Python
    finally:
        _retired.append(_side.pop())
    distributed.destroy_process_group()


def world_size() -> int:
    """Returns the number of ranks inside `init_job`, and 1 anywhere else, also in the user's job."""
    return distributed.get_world_size() if _side else 1


def rank() -> int:
    """Returns this rank inside `init_job`, and 0 anywhere else."""
    return distributed.get_rank() if _side else 0


def is_distributed() -> bool:
    """Returns whether this process is one of several ranks, in any job."""
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def rank_and_size() -> tuple[int, int]:
    """Returns this rank and the number of ranks, in any job."""
    return (distributed.get_rank(), distributed.get_world_size()) if is_distributed() else (0, 1)


def all_gather(value: Any) -> list[Any]:
    """Returns every rank's value, on every rank. Inside `rank_group` it must be JSON-serializable."""
    if _group:
        return _group.all_gather(value)
    values = [value] * world_size()
    try:
        if _side:
            distributed.all_gather_object(values, value, _side[0])
    except RuntimeError as error:
        raise Error(f"Rank {rank()} lost contact with another rank: {describe(error)[:200]}") from error
    return values


@contextmanager
def rank_group(members: list[int]) -> Iterator[None]:
    """Groups these ranks, or inside `init_job` all ranks, for `all_gather`, `barrier` and `shared_errors`."""
    global _group
    members = list(range(world_size())) if _side else members
    if len(members) < 2 or _group:
        yield
        return
    _group = _RankGroup(members)
    try:
        with shared_errors():
            yield
    finally:
        _group = None


def shared_errors() -> AbstractContextManager[None]:
    """Returns a scope in which an error on one rank is raised on the whole rank group."""
    return _group.shared_errors() if _group else nullcontext()


def is_shared(error: BaseException) -> bool:
    """Returns whether `error` came from another rank, or has been sent to the others."""
    return _group is not None and _group.last_shared is error


def barrier() -> None:
    """Waits for the rank group, and raises if one of its ranks has failed."""
    if _group:
        _group.all_gather(None)


def has_other_ranks() -> bool:
    """Returns whether the job has ranks outside the rank group, which a step may still communicate with.

    Then nothing that can differ between ranks, such as a time, may decide how many steps run.
    """
    return is_distributed() and distributed.get_world_size() > (len(_group.members) if _group else 1)


class _RankGroup:
    """All-gather over the job's key-value store; a rank sends a value or its error.

    Unlike a collective, this needs no new process group and no device, cannot be confused with the user's own
    collectives, and can time out on a rank that never arrives. HCCL also reduces no float64, has no bitwise
    reductions, and by default has no `gather`.
    """

    def __init__(self, members: list[int]) -> None:
        self.members, self._rank = members, distributed.get_rank()
        self.last_shared: BaseException | None = None  # the last failure that every rank knows of
        self._name = f"nbpkg/{xxhash.xxh64_hexdigest(str(members).encode())}"
        self._store = private.default_store()
        try:
            if absent := self._send({"value": None}, JOIN_TIMEOUT_S):
                raise Error(
                    f"Rank {absent[0]} shares this model, and did not make the same call within "
                    f"{JOIN_TIMEOUT_S:g} s. Call this on every rank. On one rank alone, pass a model that no "
                    "other shares, such as DDP's `model.module`."
                )
        except (Error, KeyboardInterrupt):
            self._store.delete_key(self._key(self._rank))
            raise
        self._end_round()

    def all_gather(self, value: Any) -> list[Any]:
        if absent := self._send({"value": value}, _STEP_TIMEOUT_S):
            raise self._share(Error(f"Rank {self._rank} lost contact with rank {absent[0]}."))
        messages = self._receive()
        if failure := self._worst_failure(messages):
            raise self._share(failure)
        return [message["value"] for message in messages]

    @contextmanager
    def shared_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.last_shared is None or self.last_shared not in (error, error.__cause__):
                self._send_failure(self._share(error))
            raise
        self.all_gather(None)

    def _share(self, error: BaseException) -> BaseException:
        self.last_shared = error
        return error

    def _send_failure(self, error: BaseException) -> None:
        is_oom = is_out_of_memory(error)
        kind = "interrupt" if isinstance(error, KeyboardInterrupt) else "oom" if is_oom else "error"
        if absent := self._send({"failure": kind, "why": describe(error)}, JOIN_TIMEOUT_S):
            self._end_round()
            text = (
                f"Rank {self._rank} failed in the middle of a step, and rank {absent[0]} is still in it, "
                f"probably waiting in a collective. End the job. The cause: {describe(error)}"
            )
            raise self._share(Error(text)) from error
        worst = self._worst_failure(self._receive())
        if is_oom and worst and not is_out_of_memory(worst):  # otherwise this rank alone would continue
            raise self._share(worst) from error

    def _worst_failure(self, messages: list[dict[str, Any]]) -> BaseException | None:
        for kind, exception in _FAILURES.items():
            for member, message in zip(self.members, messages, strict=True):
                if message.get("failure") == kind:
                    return exception(f"On rank {member}: {message['why']}")
        return None

    def _key(self, member: int, rounds_ago: int = 0) -> str:
        return f"{self._name}/{_rounds[self._name] - rounds_ago}/{member}"

    def _send(self, message: dict[str, Any], timeout: float) -> list[int]:
        """Posts this rank's message and waits for the others'. Returns the ranks that timed out."""
        self._store.set(self._key(self._rank), json.dumps(message))
        deadline = time.monotonic() + timeout
        while not self._store.check([self._key(member) for member in self.members]):
            if time.monotonic() > deadline:
                return [member for member in self.members if not self._store.check([self._key(member)])]
            time.sleep(0.001)
        return []

    def _receive(self) -> list[dict[str, Any]]:
        messages = [json.loads(self._store.get(self._key(member))) for member in self.members]
        self._end_round()
        return messages

    def _end_round(self) -> None:
        if _rounds[self._name]:  # every rank has posted since, so every rank has read it
            self._store.delete_key(self._key(self._rank, rounds_ago=1))
        _rounds[self._name] += 1
