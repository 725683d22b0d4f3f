"""Parse the `needs` column of flags.csv: what a flag requires of a strategy and of other flags.

A cell holds requirements, separated by spaces. Each is a list of alternatives, separated by `|`. An alternative is
one of `_CONDITIONS`, a parallel size as in `tp=1` or `pp>2`, a flag or `flag=value`, and a leading `!` negates it.
An unmet requirement makes the launch fail, unless it begins with one of these marks:

?   Some versions ignore the flag, or turn it off.
~   Some versions start, and the flag has its effect.

A cell that begins with `essential` marks a flag that defines the model or its training, and is never dropped.
"""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from nbpkg.planning.inputs.flags import Flags, table
from nbpkg.planning.strategy import Strategy
from nbpkg.planning.workload import Workload


@dataclass
class RunConfig:
    """A model under one strategy, with the flags that would launch it."""

    flags: Flags
    strategy: Strategy
    workload: Workload
    searched: bool  # as opposed to the script's own strategy
    old: bool  # whether it is for a MindSpeed-LLM on Megatron 0.8 or earlier
    dropped: dict[str, str] = field(default_factory=dict)  # the reason, by the flag's newest name

    def has(self, name: str) -> bool:
        return name not in self.dropped and self.flags.in_effect(name)

    @property
    def layers_per_stage(self) -> int:
        return sum(self.strategy.layers) // self.strategy.pp


Test = Callable[[RunConfig], bool]


def _window_divides_ring(run: RunConfig) -> bool:
    window, ring = run.flags.number("cp-window-size"), run.strategy.ring_group.size
    return 0 < window < ring and ring % window == 0


def _noop_layers_last(run: RunConfig) -> bool:
    strategy = run.strategy
    return all(strategy.vpp > 1 and number in strategy.chunks[-1] for number in strategy.noop_layers)


# Each with the words for it in a message.
_CONDITIONS: dict[str, tuple[str, Test]] = {
    "own": ("the script's own layout", lambda run: not run.searched),
    "mindspeed": ("MindSpeed", lambda run: run.flags.mindspeed),
    "old": ("a MindSpeed-LLM on Megatron 0.8 or earlier", lambda run: run.old),
    "sp": ("sequence parallelism", lambda run: run.strategy.sp),
    "ring>1": ("ring attention", lambda run: run.strategy.cp > run.strategy.ulysses),
    "ulysses>1": ("Ulysses attention", lambda run: run.strategy.ulysses > 1),
    "etp=1": ("each expert unsharded, on one card", lambda run: run.strategy.etp == 1),
    "recompute": ("recompute", lambda run: run.strategy.recompute != "none"),
    "selective": ("selective recompute", lambda run: run.strategy.recompute == "selective"),
    "full": ("uniform recompute", lambda run: run.strategy.recompute == "full"),
    "block": ("block recompute", lambda run: run.strategy.recompute == "block"),
    "micro-batch=1": ("a micro-batch of 1", lambda run: run.strategy.micro_batch == 1),
    "micro-batches>=2pp": (
        "2 × pp micro-batches",
        lambda run: run.strategy.micro_batches >= 2 * run.strategy.pp,
    ),
    "micro-batches>=2pp-1": (
        "2 × pp − 1 micro-batches",
        lambda run: run.strategy.micro_batches >= 2 * run.strategy.pp - 1,
    ),
    "even-stages": ("the same even number of layers in each stage", lambda run: run.strategy.has_even_stages),
    "noop-layers-last": ("all no-op layers in the last virtual stage", _noop_layers_last),
    "window-divides-ring": ("a ring of two or more whole windows", _window_divides_ring),
    "window-covers-sequence": (
        "a window as long as the sequence",
        lambda run: run.flags.number("sliding-window") >= run.workload.seq_length,
    ),
    "activations-within-model": (
        "as many layers in the model",
        lambda run: run.flags.number("recompute-activation-function-num-layers") <= sum(run.strategy.layers),
    ),
    "norms-within-model": (
        "as many layers in the model",
        lambda run: run.flags.number("recompute-norm-num-layers") <= sum(run.strategy.layers),
    ),
    "zero-memory-within-stage": (
        "as many layers in a stage",
        lambda run: run.flags.number("moe-zero-memory-num-layers") <= run.layers_per_stage,
    ),
    "dense-layers<stage": (
        "more layers in a stage than it makes dense",
        lambda run: run.flags.number("first-k-dense-replace") < run.layers_per_stage,
    ),
    "group-topk<ep": (
        "ep above its group top-k",
        lambda run: run.flags.number("moe-router-group-topk", 0) < run.strategy.ep,
    ),
}


class Need(NamedTuple):
    mark: str  # "?", "~" or ""
    reason: str  # why a flag cannot stay without it, as in "needs tp > 1"
    alternatives: list[tuple[Test, bool]]  # each with the result that meets the need

    def is_met(self, run: RunConfig) -> bool:
        return any(test(run) == wanted for test, wanted in self.alternatives)


@cache
def parse(cell: str) -> tuple[bool, list[Need]]:
    """Returns whether the flag is essential, and its requirements."""
    words = cell.split()
    return "essential" in words, [_need(word) for word in words if word != "essential"]


def _need(word: str) -> Need:
    mark = word[0] if word[0] in "?~" else ""
    alternatives, needed, refused = [], [], []
    for term in word.removeprefix(mark).split("|"):
        phrase, test = _condition(term.removeprefix("!"))
        alternatives.append((test, not term.startswith("!")))
        if term.startswith("!"):
            refused.append(phrase)
        else:
            needed.append(phrase)
    if not refused:
        reason = f"needs {' or '.join(needed)}"
    elif not needed:
        reason = f"cannot go with {' and '.join(refused)}"
    else:
        reason = f"needs {' or '.join(needed)} under {' and '.join(refused)}"
    return Need(mark, reason, alternatives)


def _condition(term: str) -> tuple[str, Test]:
    if term in _CONDITIONS:
        return _CONDITIONS[term]
    if found := re.fullmatch(r"(tp|pp|vpp|cp|ep)([=>])(\d+)", term):
        size, compare, number = found[1], operator.eq if found[2] == "=" else operator.gt, int(found[3])
        return " ".join(found.groups()), lambda run: compare(getattr(run.strategy, size), number)
    name, _, value = term.partition("=")
    name = table()[name].newest_name
    if value:
        return f"--{name} {value}", lambda run: name not in run.dropped and run.flags.text(name) == value
    return f"--{name}", lambda run: run.has(name)
