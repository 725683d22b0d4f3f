"""What editors and `help()` show: real types, and docstrings whose examples run."""

import doctest
import inspect
import re

import pytest
import torch

import nbpkg
from tests.test_docs import ROOT

FUNCTIONS = [name for name in nbpkg.__all__ if inspect.isfunction(getattr(nbpkg, name))]
CLASSES = [name for name in nbpkg.__all__ if inspect.isclass(getattr(nbpkg, name))]


def test_dir_lists_the_public_names_and_the_version():
    assert set(dir(nbpkg)) >= {*nbpkg.__all__, "__version__"} and "profile" in nbpkg.__all__
    assert re.fullmatch(r"\d+\.\d+.*", nbpkg.__version__)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_describes_its_arguments_and_result(name):
    function = getattr(nbpkg, name)
    text = inspect.getdoc(function)
    described = re.findall(r"(?m)^    \**(\w+):", text.partition("Args:\n")[2].partition("\nReturns:")[0])
    assert described == list(inspect.signature(function).parameters)
    assert "\nReturns:\n" in text and "\nExample:\n    >>> " in text


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_and_its_public_members_have_docstrings(name):
    cls = getattr(nbpkg, name)
    members = [member for key, member in inspect.getmembers(cls) if not key.startswith("_")]
    functions = [each.fget if isinstance(each, property) else each for each in members]
    own = [each for each in functions if inspect.isfunction(each) and each.__module__.startswith("nbpkg")]
    assert [each.__name__ for each in [cls, *own] if not inspect.getdoc(each)] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in FUNCTIONS + CLASSES if ">>>" in getattr(nbpkg, name).__doc__]
)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").symlink_to(ROOT / "data")
    scope = {"nbpkg": nbpkg, "torch": torch, "__name__": "__main__"}
    example = doctest.DocTestParser().get_doctest(getattr(nbpkg, name).__doc__, scope, name, None, None)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert attempted and not failed
