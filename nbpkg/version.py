"""The version, where any file can import it."""

__version__ = "0.2.0"
