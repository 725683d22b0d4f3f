"""A strategy's flags as text."""

from collections.abc import Mapping

from nbpkg.planning.inputs.flags import Flags


def run_flags(flags: Flags, seq_length: int) -> dict[str, str]:
    """Returns those of a run's flags that set its strategy, and its length, named without their dashes."""
    others = flags.with_strategy({}).given
    planned = {name: value for name, value in flags.given.items() if name not in others}
    return planned | {"seq-length": str(seq_length)}


def spelled(flags: Mapping[str, str]) -> list[str]:
    """Returns each flag as a command line has it."""
    return [f"--{name} {value}".strip() for name, value in flags.items()]


def unspelled(text: str) -> dict[str, str]:
    """Returns the flags in a text that `spelled` made."""
    pairs = (flag.strip().partition(" ") for flag in f" {text}".split(" --")[1:])
    return {name: value for name, _, value in pairs}
