"""All that the cost of a block depends on, but for the block."""

from dataclasses import dataclass
from functools import cached_property

from nbpkg.planning.costs.options import Options
from nbpkg.planning.costs.transfers import Transfers
from nbpkg.planning.strategy import Group
from nbpkg.planning.tracing.traces import Shard
from nbpkg.planning.workload import Workload


@dataclass(frozen=True)
class Setting:
    """A workload as one card sees it. Strategies that differ only in their pipeline or recompute share one."""

    workload: Workload
    transfers: Transfers
    options: Options
    shard: Shard
    ulysses: Group
    ring: Group
    experts: Group

    @cached_property
    def hidden_bytes(self) -> int:
        """The size of the states that pass between layers."""
        return self.shard.own_tokens * self.workload.hidden * self.workload.element_bytes

    def sharded_bytes(self, width: int) -> int:
        """Returns the size of one card's share of an activation that is split by its width."""
        return self.shard.tokens * width // self.shard.tp * self.workload.element_bytes

    def exposed_ms(self, transfer_ms: float, beside_ms: float) -> float:
        """Returns what a transfer adds when it runs beside other work."""
        return transfer_ms - self.transfers.card.overlap * min(transfer_ms, beside_ms)
