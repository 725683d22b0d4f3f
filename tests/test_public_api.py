"""Everything that is promised for good.

public_api.txt pins today's API. `python -m tests.test_public_api` writes it anew. released/ has each release's
copy, which is never edited, and today's API must contain them all.
"""

import ast
import dataclasses
import hashlib
import inspect
import re
from pathlib import Path

import pytest

import nbpkg
from nbpkg.cli.options import build_parser
from nbpkg.extraction.blocks import Blocks
from nbpkg.kernels.replay import Replay
from nbpkg.loading import KINDS
from nbpkg.results.store import VERSION
from tests.results.test_store import SAMPLES

PINNED = Path(__file__).with_name("public_api.txt")
RELEASED = sorted(PINNED.with_name("released").glob("api-*.txt"))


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
        described = inspect.isfunction(value) or dataclasses.is_dataclass(value)
        yield name + (signature(value) if described else "")
    yield from (line for line in members(Blocks) if line.startswith(("Blocks.names", "Blocks.run")))
    yield from (f"Replay.{name}" for name in Replay.__dataclass_fields__)
    for path in sorted(SAMPLES.glob(f"v{VERSION}/*.json")):
        cls = KINDS[path.stem]
        yield from members(cls)
        for table, columns in cls._columns.items():
            if table != "codes":  # only the verdict reads it
                yield f"{cls.__name__}.{table}: {' '.join(columns)}"
    for name, command in build_parser()._subparsers._group_actions[0].choices.items():
        words = [word for each in command._actions[1:] for word in each.option_strings or [each.dest]]
        yield f"nbpkg {name} {' '.join(words)}"


def test_the_public_names_signatures_and_columns():
    assert list(surface()) == PINNED.read_text().splitlines()


def entries(lines):
    """Returns the rest of each line by its subject: a name, a table or a command."""
    return dict(re.fullmatch(r"(nbpkg \w+|[\w.]+:?)(.*)", line).groups() for line in lines)


def arguments(text):
    """Returns the names that can be given by position, and each argument's default, or None if it has none."""
    spec = ast.parse(f"def f{text.replace('<factory>', '...')}: pass").body[0].args
    padded = [None] * (len(spec.args) - len(spec.defaults)) + spec.defaults + spec.kw_defaults
    pairs = zip(spec.args + spec.kwonlyargs, padded, strict=True)
    defaults = {each.arg: default and ast.unparse(default) for each, default in pairs}
    rest = {stars: "()" for stars, each in [("*", spec.vararg), ("**", spec.kwarg)] if each}
    return [each.arg for each in spec.args], defaults | rest


def contains(new, old):
    if not old.startswith("("):
        return set(old.split()) <= set(new.split())
    if not new.startswith("("):
        return False
    (old_order, old_defaults), (new_order, new_defaults) = arguments(old), arguments(new)
    kept = all(
        name in new_defaults and was in (None, new_defaults[name]) for name, was in old_defaults.items()
    )
    optional = all(new_defaults[name] for name in new_defaults.keys() - old_defaults.keys())
    return kept and optional and new_order[: len(old_order)] == old_order


def upgraded(line):
    """Applies the one default that has changed, for which CHANGELOG.md has the upgrade step."""
    return line.replace("max_gib=2.0", "max_gib=None")


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.stem)
def test_todays_api_contains_each_release(path):
    today, then = entries(surface()), entries(map(upgraded, path.read_text().splitlines()))
    assert [name for name in then if name not in today or not contains(today[name], then[name])] == []


@pytest.mark.parametrize(
    ("new", "keeps"),
    [
        ("(a, b=1, d=0, *, c=2, e=0, **more)", True),
        ("(a=None, b=1, c=2)", True),
        ("(a, b=1)", False),
        ("(a, b=5, *, c=2)", False),
        ("(a, d=0, b=1, *, c=2)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, b=1, *, c=2, d)", False),
        ("", False),
    ],
)
def test_what_counts_as_a_break(new, keeps):
    assert contains(new, "(a, b=1, *, c=2)") == keeps


def test_what_a_release_left_is_never_edited():
    listed = dict(line.split()[::-1] for line in (RELEASED[0].parent / "SHA256SUMS").read_text().splitlines())
    assert {f"released/{path.name}" for path in RELEASED} <= listed.keys()
    assert {
        name: hashlib.sha256((PINNED.parent / name).read_bytes()).hexdigest() for name in listed
    } == listed


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
