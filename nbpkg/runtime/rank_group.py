"""Agreement among the ranks that share a model.

They talk through the job's key-value store. Unlike a collective, that needs no new group and no device, cannot get
mixed up with the user's own collectives, and can give up on a rank that never comes.
"""

import json
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import xxhash
from torch import distributed

from nbpkg.errors import Error, describe
from nbpkg.runtime import private
from nbpkg.runtime.devices import is_out_of_memory

ROLL_CALL_S = 60.0
_STEP_S = 1800.0  # as long as torch waits for a collective
_turns: Counter[str] = Counter()  # how often each set of ranks has spoken


class RankGroup:
    """Ranks that speak in turns. In each turn every one gives a value, or says that it has failed."""

    def __init__(self, members: list[int]) -> None:
        self.members, self._rank = members, distributed.get_rank()
        self._name = f"nbpkg/{xxhash.xxh64_hexdigest(str(members).encode())}"
        self._store = private.default_store()
        self.known: BaseException | None = None  # the last failure of which all have heard
        self._say({"value": None})
        try:
            absent = self._wait(ROLL_CALL_S)
        except KeyboardInterrupt:
            self._store.delete_key(self._key(self._rank))
            raise
        if absent:
            self._store.delete_key(self._key(self._rank))
            raise Error(
                f"Rank {absent[0]} shares this model, and did not make the same call within {ROLL_CALL_S:g} s. "
                "Call this on every rank. On one rank alone, pass a model that no other shares, such as DDP's "
                "`model.module`."
            )
        self._end_turn()

    def gather(self, value: Any) -> list[Any]:
        self._say({"value": value})
        if absent := self._wait(_STEP_S):
            self.known = Error(f"Rank {self._rank} lost touch with rank {absent[0]}.")
            raise self.known
        said = [json.loads(self._store.get(self._key(member))) for member in self.members]
        self._end_turn()
        if failure := self._gravest(said):
            self.known = failure
            raise failure
        return [each["value"] for each in said]

    @contextmanager
    def failing_as_one(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.known is None or self.known not in (error, error.__cause__):
                self._announce(error)
            raise
        self.gather(None)

    def _announce(self, error: BaseException) -> None:
        kind = "memory" if is_out_of_memory(error) else "error"
        self._say(
            {"failure": "interrupt" if isinstance(error, KeyboardInterrupt) else kind, "why": describe(error)}
        )
        self.known = error
        absent = self._wait(ROLL_CALL_S)
        said = [] if absent else [json.loads(self._store.get(self._key(member))) for member in self.members]
        self._end_turn()
        if absent:
            self.known = Error(
                f"Rank {self._rank} broke off in the middle of a step, and rank {absent[0]} is still in it, "
                f"probably waiting in a collective. End the job. The cause: {describe(error)}"
            )
            raise self.known from error
        gravest = self._gravest(said)
        if kind == "memory" and gravest and not is_out_of_memory(gravest):  # or this rank alone would go on
            self.known = gravest
            raise gravest from error

    def _gravest(self, said: list[dict[str, Any]]) -> BaseException | None:
        for kind, cls in [
            ("error", Error),
            ("interrupt", KeyboardInterrupt),
            ("memory", torch.OutOfMemoryError),
        ]:
            for member, each in zip(self.members, said, strict=False):
                if each.get("failure") == kind:
                    return cls(f"On rank {member}: {each['why']}")
        return None

    def _key(self, member: int, turns_ago: int = 0) -> str:
        return f"{self._name}/{_turns[self._name] - turns_ago}/{member}"

    def _say(self, message: dict[str, Any]) -> None:
        self._store.set(self._key(self._rank), json.dumps(message))

    def _wait(self, seconds: float) -> list[int]:
        """Returns the ranks that have not spoken in time."""
        deadline = time.monotonic() + seconds
        while not self._store.check([self._key(member) for member in self.members]):
            if time.monotonic() > deadline:
                return [member for member in self.members if not self._store.check([self._key(member)])]
            time.sleep(0.001)
        return []

    def _end_turn(self) -> None:
        if _turns[self._name]:  # all have spoken since, so all have read it
            self._store.delete_key(self._key(self._rank, turns_ago=1))
        _turns[self._name] += 1
