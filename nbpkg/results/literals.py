# FORWARD: use nbpkg.results.grid.typed_value
from nbpkg.results.grid import typed_value  # noqa: F401
