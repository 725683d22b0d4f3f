# FORWARD: use nbpkg.planning.copies.copy_of
from nbpkg.planning.copies import copy_of

__all__ = ["copy_of"]
