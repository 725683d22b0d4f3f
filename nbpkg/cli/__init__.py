"""The command line, and `launch`, which runs a command on several processes."""

from nbpkg.cli.commands import main

__all__ = ["main"]
