import multiprocessing
import random
import threading
import uuid

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import nbpkg
from nbpkg import golden_data_cache
from nbpkg.kernels.golden.cache import cached_reference

cached = golden_data_cache(__file__)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NBPKG_CACHE", str(tmp_path))
    return tmp_path / "golden"


@pytest.fixture
def runs(capsys):
    """The functions under test print a dot each time that they really run."""
    return lambda: capsys.readouterr().out.count(".")


@cached
def echo(*args, **kwargs):
    print(".")
    return args, kwargs


@cached
def sampled(size):
    print(".")
    return np.random.rand(size).tolist(), torch.rand(size).tolist(), random.random()


def test_the_seed_counts_and_a_hit_advances_the_generators(runs):
    def series(seed, function):
        for seeder in (np.random.seed, torch.manual_seed, random.seed):
            seeder(seed)
        return function(3), function(3), np.random.rand(), torch.rand(()), random.random()

    first = series(1, sampled)
    assert series(1, sampled) == first and runs() == 2
    assert first == series(1, sampled.__wrapped__) != series(2, sampled)


def test_an_edit_counts_even_in_a_helper(runs):
    def defined(step, comment=""):
        scope = {"__name__": "__main__"}
        exec(f"{comment}\ndef helper(x): return x + {step}\ndef f(x): print('.'); return helper(x)", scope)
        return cached(scope["f"])

    assert [defined(1)(1), defined(2)(1), defined(1, "# a comment")(1), runs()] == [2, 3, 2, 2]


def test_different_calls_never_share_an_entry(runs):
    calls = [
        ((), {"a": 1}),
        ((), {"b": 1}),
        (([1, 2], 3), {}),
        ((1, [2, 3]), {}),
        ((1,), {}),
        ((1.0,), {}),
        ((True,), {}),
    ]
    assert [repr(echo(*args, **kwargs)) for args, kwargs in calls * 2] == list(map(repr, calls * 2))
    assert runs() == len(calls)


def test_equal_tensors_share_one(runs):
    values = torch.arange(6.0).view(2, 3)
    for each in (values, values.clone()):
        assert torch.equal(echo(each)[0][0], values)
    assert runs() == 1
    assert echo(values.view(3, 2))[0][0].shape == (3, 2)


def test_what_cannot_be_keyed_is_not_cached(runs):
    for _ in range(2):
        with pytest.warns(UserWarning, match="uncached"):
            echo(threading.Lock())
    assert runs() == 2


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
LEAVES |= st.sampled_from(
    [np.float16(2), np.zeros((0, 3)), np.eye(2).T, torch.ones(2).bfloat16(), torch.tensor(3)]
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.recursive(
        LEAVES, lambda x: st.lists(x) | st.tuples(x) | st.dictionaries(st.integers(), x), max_leaves=6
    )
)
def test_a_value_comes_back_with_its_types(value):
    key = uuid.uuid4().hex
    cached_reference(key, lambda: [value])
    assert repr(cached_reference(key, list)) == repr([value])


def test_methods_and_writes_to_arguments(runs):
    class Case:
        scale = 2

        @cached
        def golden(self, sums):
            print(".")
            sums += self.scale
            return sums

    for scale in (2, 2, 3):
        case, sums = Case(), np.zeros(2)
        case.scale = scale
        assert case.golden(sums).tolist() == sums.tolist() == [scale] * 2
    assert runs() == 2


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + b"\1", lambda data: b""])
def test_a_damaged_entry_is_computed_again(damage, folder, runs):
    echo(np.zeros(99))
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert not echo(np.zeros(99))[0][0].any() and not echo(np.zeros(99))[0][0].any()
    assert runs() == 2


def test_the_size_limit(folder):
    capped = golden_data_cache(__file__, max_bytes=50_000)(lambda n: np.full(1000, n))
    assert [capped(n)[0] for n in range(20)] == list(range(20))
    assert 30_000 < sum(entry.stat().st_size for entry in folder.iterdir()) <= 50_000


def hammer(_):
    return all((echo(np.full(20_000, n % 5))[0][0] == n % 5).all() for n in range(30))


def test_processes_share_a_folder(folder):
    with multiprocessing.get_context("fork").Pool(4) as pool:
        assert all(pool.map(hammer, range(4)))
    assert len(list(folder.iterdir())) == 5


def test_a_sweep_caches_its_references(folder):
    def sweep(seed):
        grid = {"C": [3, 8], "direction": ["forward", "backward"]}
        result = nbpkg.sweep("three_interpolate", grid=grid, seed=seed)
        return result.table.max_abs_err.tolist(), {entry.stat().st_ino for entry in folder.iterdir()}

    errors, entries = sweep(0)
    assert len(entries) == 4 and sweep(0) == (errors, entries)  # a miss would replace the file
    assert len(sweep(1)[1]) == 8


def test_a_counter_is_no_input_unless_it_is_read():
    log, counts, total = [], {"calls": 0}, 0

    @cached
    def counted(x):
        nonlocal total
        log.append(x)
        counts["calls"] += 1
        total += 1
        return x

    @cached
    def reading(x):
        log.append(x)
        return len(log)

    assert [counted(5), counted(5)] == [5, 5] and (log, counts, total) == ([5], {"calls": 1}, 1)
    with pytest.warns(UserWarning, match="uncached"):
        assert [reading(5), reading(5)] == [2, 3]
