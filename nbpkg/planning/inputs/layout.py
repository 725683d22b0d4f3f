# FORWARD: use nbpkg.planning.inputs.from_script
from nbpkg.planning.inputs.from_script import own_strategy, parallel_sizes

__all__ = ["own_strategy", "parallel_sizes"]
