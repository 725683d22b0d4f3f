"""What drives the package from above: the command line, `doctor`, `init` and `launch`."""

from nbpkg.cli.arguments import main

__all__ = ["main"]
