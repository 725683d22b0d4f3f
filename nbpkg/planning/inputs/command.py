# FORWARD: use nbpkg.planning.inputs.launch.launch_of
from nbpkg.planning.inputs.launch import launch_of

__all__ = ["launch_of"]
