# FORWARD: use nbpkg.planning.inputs.flags.format_flags, parse_flags and Flags.strategy_flags
from nbpkg.planning.inputs.flags import Flags, format_flags, parse_flags

spelled, unspelled = format_flags, parse_flags


def run_flags(flags: Flags, seq_length: int) -> dict[str, str]:
    return flags.strategy_flags() | {"seq-length": str(seq_length)}
