"""The version, where any file can import it."""

__version__ = "0.1.0"
