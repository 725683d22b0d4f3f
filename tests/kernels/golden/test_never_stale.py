"""Each row is a notebook: a function `f`, and a change to something that it reads."""

import subprocess
import sys
import textwrap
import warnings
from types import ModuleType

import numpy as np
import pytest
import torch

import nbpkg
from nbpkg.kernels.golden.keys import code_digest, digest

IMPORTS = """
import collections, dataclasses, datetime, enum, functools, math, operator, os, pathlib, random, sys, time
import threading, types, unittest
import numpy as np, torch, settings
"""
CLASS = "class Cfg:\n scales = (2.0,)\n"
BUMP = "Cfg.scales = (3.0,)"

# What is defined first, what `f` returns, and the change.
KEYED = {
    "a tuple on a class": (CLASS, "Cfg.scales[0]", BUMP),
    "an inherited attribute": (CLASS + "class Sub(Cfg): pass\nc = Sub()", "c.scales", BUMP),
    "a nested class": ("class A:\n class B:\n  d = {'k': [1]}", "A.B.d['k'][0]", "A.B.d['k'][0] = 2"),
    "a class with no module": (
        "s = {}; exec('class A: __call__ = lambda s: 1', s); a = s['A']()",
        "a()",
        "s['A'].__call__ = lambda s: 2",
    ),
    "a standard module's value": ("", "sys.argv[0]", "patch.setattr(sys, 'argv', ['other'])"),
    "a metaclass": ("class M(type): n = 1\nclass A(metaclass=M): pass", "A.n", "M.n = 2"),
    "a computed attribute": (CLASS, "getattr(Cfg, 'sca' + 'les'.lower())", BUMP),
    "a property": ("N = 1\nclass A:\n n = property(lambda self: N)\na = A()", "a.n", "N = 2"),
    "slots": ("class A: __slots__ = ('n',)\na = A(); a.n = 1", "a.n", "a.n = 2"),
    "what pickle leaves out": (
        "class A:\n def __getstate__(s): return {}\na = A(); a.n = 1",
        "a.n",
        "a.n = 2",
    ),
    "a dict's attribute": ("class D(dict): pass\nd = D(); d.n = 1", "d.n", "d.n = 2"),
    "a dataclass": ("@dataclasses.dataclass(frozen=True)\nclass A: n: int\na = A(1)", "a.n", "a = A(2)"),
    "a named tuple": ("a = collections.namedtuple('A', 'n')(1)", "a.n", "a = a._replace(n=2)"),
    "an enum": ("E = enum.Enum('E', {'A': 1})", "E.A.value", "E = enum.Enum('E', {'A': 2})"),
    "a function's attribute": ("def g(): pass\ng.n = 1", "g.n", "g.n = 2"),
    "a bound method": ("S = {'n': 1}; get = S.get", "get('n')", "S['n'] = 2"),
    "a partial": ("N = 1; g = functools.partial(lambda x: x + N, 1)", "g()", "N = 2"),
    "a library's wrapper": ("N = 1\n@torch.no_grad()\ndef g(): return N", "g()", "N = 2"),
    "vectorize": ("N = 1; g = np.vectorize(lambda x: x + N, otypes=[int]); g(1)", "int(g(1))", "N = 2"),
    "a wrapper of a cached function": (
        "N = 1; g = cached(lambda: 1); h = functools.wraps(g)(lambda: g() + N)",
        "h()",
        "N = 2",
    ),
    "a library's function, wrapped": (
        "g = torch.vmap(torch.sum)",
        "g(torch.ones(2, 3)).tolist()",
        "g = torch.vmap(torch.sum, 1)",
    ),
    "a cached property": (
        "class A:\n n = functools.cached_property(abs)\na = A(); a.n = 1",
        "a.n",
        "a.n = 2",
    ),
    "a decorator class": (
        "class D:\n def __get__(s, *_): pass\n def __call__(s): return s.n\n"
        "g = functools.wraps(abs)(D()); g.n = 1",
        "g()",
        "g.n = 2",
    ),
    "a module": ("", "settings.inner.n", "settings.inner.n = 2"),
    "a module as an argument": ("def g(m): return m.n", "g(settings)", "settings.n = 2"),
    "a module in an object": ("a = types.SimpleNamespace(m=settings)", "a.m.n", "settings.n = 2"),
    "a module by a computed name": ("", "getattr(settings, 'N'.lower())", "settings.n = 2"),
    "a module in a format": ("", "'{0.n}'.format(settings)", "settings.n = 2"),
    "an attribute that appears": ("", "hasattr(settings, 'new')", "settings.new = 2"),
    "an import inside": ("def g():\n from settings import n\n return n", "g()", "settings.n = 2"),
    "a patched library": ("", "math.tau", "patch.setattr(math, 'tau', 6)"),
    "a test's attribute": (
        "class T(unittest.TestCase):\n n = 1\n def g(self): return self.h()\n def h(self): return self.n\n"
        " def test(self): time.time()\nt = T(); t.lock = threading.Lock()",
        "t.g()",
        "T.n = 2",
    ),
    "one of our operators": (
        "import nbpkg; x = torch.ones(1)",
        "nbpkg.scatter_max(x, torch.tensor([0]))[0].item()",
        "x += 1",
    ),
    "a layer": ("net = torch.nn.Linear(1, 1)", "net(torch.ones(1)).item()", "net.bias.data += 1"),
    "a gradient": ("x = torch.ones(1); x.grad = x + 1", "x.grad.item()", "x.grad += 1"),
    "strides": ("x = torch.ones(2, 2)", "x.stride()", "x = x.T"),
    "the default dtype": ("", "torch.tensor(0.1).item()", "torch.set_default_dtype(torch.float64)"),
    "torch's print options": ("", "str(torch.tensor(0.123456))", "torch.set_printoptions(precision=2)"),
    "grad mode": ("", "torch.is_grad_enabled()", "torch.set_grad_enabled(False)"),
    "a seed that is only read": ("torch.manual_seed(1)", "torch.initial_seed()", "torch.manual_seed(2)"),
    "a function's name": ("def a(): pass\ndef b(): pass\ng = a", "g.__name__", "g = b"),
    "a format in a global": ("t = '{0.n}'", "t.format(settings)", "settings.n = 2"),
    "an alias": ("a = [1]; b = a\ndef g(): a[0] = 2; n = b[0]; a[0] = 1; return n", "g()", "b = [1]"),
    "an alias of a log": (
        "a = b = []\ndef g(): a.append(1); n = len(b); b.clear(); return n",
        "g()",
        "b = []",
    ),
    "a tensor's hook": (
        "x = torch.ones(1, requires_grad=True)",
        "torch.autograd.grad(x * 2, x)[0].item()",
        "x.register_hook(lambda g: g * 2)",
    ),
    "a set's order": ("s = {0, 8}", "list(s)", "s = {8, 0}"),
    "a generator of its own": ("N = 1", "np.random.default_rng(N).random()", "N = 2"),
}

# What is defined first, what `f` returns, and what the warning must name.
REFUSED = {
    "one entry incremented": (
        "S = {'calls': 0, 'n': 1}\ndef g(): S['calls'] += 1; return S['n']",
        "g()",
        "`S`",
    ),
    "a counter": ("N = 0\ndef g():\n global N; N += 1; return N", "g()", "changes `N`"),
    "an iterator": ("it = iter([1, 2, 3])", "next(it)", "changes `it`"),
    "globals()": ("N = 1", "globals()['N']", "globals"),
    "eval": ("N = 1", "eval('N')", "eval"),
    "sys.modules": ("", "sys.modules['settings'].n", "uses .*`modules`|objects"),
    "the environment": ("", "os.environ.get('N')", "environ"),
    "getenv": ("from os import getenv", "getenv('N')", "os.getenv"),
    "a file": ("open('n', 'w').close()", "open('n').close()", "open"),
    "a path": ("p = pathlib.Path('n')", "p.exists()", "pathlib"),
    "NumPy's file": ("np.save('n', 1)", "int(np.load('n.npy'))", "load"),
    "torch's file": ("open('n', 'w').write('1234')", "torch.from_file('n', size=1).item()", "from_file"),
    "a reader by a computed name": ("np.save('n', 1)", "int(getattr(np, 'LOAD'.lower())('n.npy'))", "a file"),
    "a compiled reader": (
        "from safetensors.numpy import *; save_file({'a': np.ones(1)}, 'n')",
        "load_file('n')['a'].item()",
        "safetensors",
    ),
    "a view's base": ("a = np.zeros(3)[:1]", "a.base.sum()", "`base`"),
    "a docstring": ("class A: 'text'", "A.__doc__", "__doc__"),
    "a clock": ("", "time.time()", "time.time"),
    "a date": ("", "datetime.date.today().day", "datetime"),
    "a lock": ("lock = threading.Lock()", "lock.locked()", "lock"),
    "a generator function": ("it = (n for n in range(9))", "next(it)", "generator"),
    "a memoized function": ("g = functools.cache(lambda: 1)", "g()", "memoized"),
    "the system's RNG": ("r = random.SystemRandom()", "r.random()", "SystemRandom"),
    "NumPy with no seed": ("", "np.random.default_rng().random()", "no seed"),
    "Python with no seed": ("", "random.Random().random()", "no seed"),
    "torch with no seed": ("", "torch.Generator().seed()", "no seed"),
    "an import that is not loaded": (
        "def g():\n try: import absent\n except ImportError: pass",
        "g()",
        "absent",
    ),
}


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = ModuleType("settings")
    settings.n, settings.inner = 1, ModuleType("settings.inner")
    settings.inner.n = 1
    monkeypatch.setitem(sys.modules, "settings", settings)
    cached = nbpkg.golden_data_cache(__file__, tmp_path / "golden")

    def run(setup, result):
        scope = {"__name__": "__main__", "cached": cached, "patch": monkeypatch}
        exec(f"{IMPORTS}\n{setup}\ndef f():\n print('ran')\n return {result}", scope)
        return scope, cached(scope["f"])

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "golden_data_cache")
        yield run
    torch.set_default_dtype(torch.float32)
    torch.set_grad_enabled(True)
    torch.set_printoptions(profile="default")


@pytest.mark.parametrize(("setup", "result", "change"), KEYED.values(), ids=KEYED)
def test_it_hits_until_something_changes(notebook, capsys, setup, result, change):
    scope, cached = notebook(setup, result)
    before = cached()
    assert cached() == before and capsys.readouterr().out.count("ran") == 1
    exec(change, scope)
    assert cached() == scope["f"]() != before


@pytest.mark.parametrize(("setup", "result", "cause"), REFUSED.values(), ids=REFUSED)
def test_it_runs_uncached_and_says_why(notebook, capsys, setup, result, cause):
    _, cached = notebook(setup, result)
    for _ in range(2):
        with pytest.warns(UserWarning, match=f"uncached.*({cause})"):
            cached()
    assert capsys.readouterr().out.count("ran") == 2


@pytest.mark.filterwarnings("ignore:golden_data_cache")
def test_an_entry_beside_a_counter(notebook):
    scope, cached = notebook(*REFUSED["one entry incremented"][:2])
    with pytest.warns(UserWarning):
        assert [cached(), cached()] == [1, 1]
        scope["S"]["n"] = 5
        assert cached() == 5 and scope["S"]["calls"] == 3


def test_a_global_module_hook(notebook):
    _, cached = notebook("layer = torch.nn.Identity()", "layer(torch.ones(1)).item()")
    assert cached() == 1
    with torch.nn.modules.module.register_module_forward_hook(lambda _, __, output: output * 2):
        assert cached() == 2


def test_a_changed_setting_is_never_skipped(notebook):
    _, cached = notebook("", "torch.set_default_dtype(torch.float64)")
    with pytest.warns(UserWarning, match="changes the default dtype"):
        cached()


def test_a_global_array_that_is_read_and_written(notebook, capsys):
    scope, cached = notebook("total = np.zeros(1)", "np.add(total, 1, out=total).item()")
    for _ in range(2):
        scope["total"][:] = 0
        assert [cached(), cached(), scope["total"].item()] == [1, 2, 2]
    assert capsys.readouterr().out.count("ran") == 2


def test_arguments_that_share_memory(tmp_path):
    @nbpkg.golden_data_cache(__file__, tmp_path)
    def f(a, b):
        a += 1
        return b.tolist()

    shared = np.zeros(2)
    assert f(np.zeros(2), torch.zeros(2).double()) == [0, 0]
    assert f(shared, torch.from_numpy(shared)) == [1, 1]


NOT_CODE = {
    "a patched library",
    "a standard module's value",
    "a function's name",
    "an alias",
    "a set's order",
    "an alias of a log",
    "a tensor's hook",
    "a gradient",
    "strides",
    "the default dtype",
    "torch's print options",
    "grad mode",
    "a seed that is only read",
}
CODE = {name: row for name, row in KEYED.items() if name not in NOT_CODE}


@pytest.mark.parametrize(("setup", "result", "change"), CODE.values(), ids=CODE)
def test_the_digest_that_allows_a_resume(notebook, setup, result, change):
    scope, _ = notebook(setup, result)
    before = code_digest(scope["f"])
    scope["f"]()
    assert code_digest(scope["f"]) == before
    exec(change, scope)
    assert code_digest(scope["f"]) != before


def test_a_sweep_follows_a_class_attribute():
    class Cfg:
        scales = (2.0,)

    kernel = nbpkg.Kernel(
        "scale", inputs=lambda n: torch.randn(n), reference=lambda x: x * Cfg.scales[0], axes={"n": [64]}
    )

    def sweep(factor, **options):
        return nbpkg.sweep(kernel, implementation=lambda x: x * factor, grid={"n": [64]}, **options)

    first = sweep(2)
    Cfg.scales = (3.0,)
    assert first.ok and sweep(3).ok and not sweep(2).ok
    with pytest.raises(nbpkg.Error, match="cannot be resumed"):
        sweep(2, resume=first)


@pytest.mark.slow
def test_another_process_hits(tmp_path):
    script = """
        import enum, unittest, numpy as np, torch, nbpkg
        Kind = enum.Enum("Kind", "A B")
        class Case(unittest.TestCase):
            kinds = {"x", "y", "z", Kind.A, Kind.B}
            @nbpkg.golden_data_cache("case.py", FOLDER)
            def golden(self, n):
                print("ran")
                return torch.from_numpy(np.random.rand(n).astype(np.float32)).sum().item() + len(self.kinds)
        np.random.seed(1)
        print(Case().golden(3), np.random.rand())
    """
    command = [sys.executable, "-c", textwrap.dedent(script).replace("FOLDER", repr(str(tmp_path)))]
    first, second = (subprocess.run(command, capture_output=True, text=True, check=True).stdout for _ in "12")
    assert first == "ran\n" + second


@pytest.mark.parametrize("at", [0, 2**23 - 1, 2**23, 3 * 2**23])
def test_one_byte_of_a_large_array_changes_its_digest_and_threads_do_not(at, monkeypatch):
    array = np.zeros(3 * 2**23 + 1, np.uint8)
    before = digest(array)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert digest(array) == before
    array[at] = 1
    assert digest(array) != before
