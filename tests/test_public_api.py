"""Everything that is promised for good. A line of public_api.txt may gain optional arguments, and never go."""

import inspect
from pathlib import Path

import nbpkg
from nbpkg.cli import _parser
from nbpkg.extraction.blocks import Blocks
from nbpkg.kernels.replay import Replay
from tests.results.test_store import SAMPLES


def signature(function):
    found = inspect.signature(function)
    plain = [each.replace(annotation=each.empty) for each in found.parameters.values() if each.name != "self"]
    return str(inspect.Signature(plain))


def members(cls):
    for name, member in inspect.getmembers(cls):
        if not name.startswith("_") and (isinstance(member, property) or inspect.isfunction(member)):
            yield f"{cls.__name__}.{name}{signature(member) if callable(member) else ''}"


def surface():
    for name in nbpkg.__all__:
        value = getattr(nbpkg, name)
        described = callable(value) and name not in ("Error", "AdsGroupPoints")
        yield name + (signature(value) if described else "")
    yield from (line for line in members(Blocks) if line.startswith(("Blocks.names", "Blocks.run")))
    yield from (f"Replay.{name}" for name in Replay.__dataclass_fields__)
    for path in sorted(SAMPLES.glob("v1/*.json")):
        cls = type(nbpkg.load(path))
        yield from members(cls)
        for table, columns in cls._columns.items():
            yield f"{cls.__name__}.{table}: {' '.join(columns)}"
    for name, command in _parser()._subparsers._group_actions[0].choices.items():
        words = [word for each in command._actions[1:] for word in each.option_strings or [each.dest]]
        yield f"nbpkg {name} {' '.join(words)}"


def test_the_public_names_signatures_and_columns():
    assert list(surface()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()
