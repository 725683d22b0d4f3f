"""Packages that load on use."""

from importlib import import_module
from types import ModuleType

from nbpkg.errors import Error, describe


def require(module: str, package: str) -> ModuleType:
    """Imports `module`, or says which `package` to install."""
    try:
        return import_module(module)
    except ImportError as error:
        raise Error(f"This needs {package} ({describe(error)}). Run: pip install {package}") from error
