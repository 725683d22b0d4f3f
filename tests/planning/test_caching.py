"""Caching, on disk and within a search, never changes a plan."""

import subprocess
import sys
from unittest import mock

import pytest

import nbpkg
from nbpkg.planning.tracing import client
from nbpkg.runtime.processes import ChildProcess
from tests.planning.files import LLAMA_7B, TINY, llama

pytestmark = pytest.mark.slow


@pytest.fixture
def dry_runs(tmp_path, monkeypatch):
    """An empty cache, and a list that gains each dry run that is made."""
    monkeypatch.setenv("NBPKG_CACHE", str(tmp_path / "cache"))
    made, dry_run = [], client.dry_run
    monkeypatch.setattr(client, "dry_run", lambda *request: made.append(request) or dry_run(*request))
    return made


def test_another_plan_in_a_new_process_needs_neither_megatron_nor_torch():
    nbpkg.plan(LLAMA_7B)
    program = f"""
import subprocess, sys, nbpkg
subprocess.Popen.__init__ = None
print(nbpkg.plan({str(LLAMA_7B)!r}, devices=16, memory_gib=30).table.peak_bytes.sum(), "torch" in sys.modules)
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    here = nbpkg.plan(LLAMA_7B, devices=16, memory_gib=30).table.peak_bytes.sum()
    assert printed.stdout.split() == [str(here), "False"], printed.stderr


@pytest.mark.parametrize(
    "flags", ["--ffn-hidden-size 8192", "--vocab-size 1024", "--hidden-dropout 0.1", "--seq-length 2048"]
)
def test_another_model_gets_its_own_dry_run(tmp_path, dry_runs, flags):
    path = llama(tmp_path)
    first = nbpkg.plan(path, search=False)
    nbpkg.plan(path, search=False, devices=4, memory_gib=9)
    assert len(dry_runs) == 1
    path.write_text(f"{path.read_text().strip()} {flags}")
    assert nbpkg.plan(path, search=False).table.peak_bytes[0] != first.table.peak_bytes[0]
    assert len(dry_runs) == 2


def test_the_worker_uses_the_callers_import_path(tmp_path, dry_runs):
    (tmp_path / "megatron.py").write_text("raise SystemExit('the wrong Megatron')")
    caller = tmp_path / "elsewhere" / "ask.py"
    caller.parent.mkdir()
    caller.write_text(f"import nbpkg; print(nbpkg.plan({str(TINY)!r}, search=False).table.fits[0])")
    printed = subprocess.run(
        [sys.executable, caller], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert printed.stdout.split() == ["True"], printed.stderr


def test_the_key_follows_megatrons_source_and_what_is_installed(tmp_path, monkeypatch):
    source = tmp_path / "megatron" / "core" / "mlp.py"
    source.parent.mkdir(parents=True)
    monkeypatch.setattr(client, "_search_path", lambda: [str(tmp_path)])
    changes = [
        lambda: source.write_text("width = 1"),
        lambda: source.write_text("width = 2"),
        (tmp_path / "einops-9.9.dist-info").mkdir,
        lambda: monkeypatch.setenv("TORCH_LINEAR_FLATTEN_3D", "1"),
    ]
    keys = []
    for change in changes:
        change()
        keys.append(client._environment_digest.__wrapped__())
    assert len(set(keys)) == len(changes) and keys[-1] == client._environment_digest.__wrapped__()


@pytest.mark.parametrize(
    "damage", [lambda text: b"", lambda text: text[:-9], lambda text: text.replace(b'"peak": ', b'"peak": 1')]
)
def test_a_damaged_dry_run_is_made_again(tmp_path, dry_runs, damage):
    path = llama(tmp_path)
    first = nbpkg.plan(path, search=False)
    (entry,) = (tmp_path / "cache" / "dry-runs").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert nbpkg.plan(path, search=False).table.equals(first.table) and len(dry_runs) == 2


def test_a_cache_that_cannot_be_written_to_only_costs_time(tmp_path, dry_runs):
    (tmp_path / "cache").write_text("a file, where a folder should be")
    first, second = (nbpkg.plan(llama(tmp_path), search=False) for _ in range(2))
    assert first.table.equals(second.table) and len(dry_runs) == 2


def test_a_searched_row_equals_the_plan_of_its_own_script(tmp_path, monkeypatch):
    """Nothing that the search shared among its strategies, or that an earlier dry run left, reaches a row."""
    plan = nbpkg.plan(llama(tmp_path, "--overlap-grad-reduce"), memory_gib=30)
    rows = (
        plan.table[plan.table.fits].groupby(["recompute", "distributed_optimizer"]).sample(2, random_state=0)
    )
    assert len(rows) == 12
    figures = ["held_bytes", "first_step_peak_bytes", "peak_bytes", "step_ms"]
    for number, row in rows.iterrows():
        monkeypatch.setenv("NBPKG_CACHE", str(tmp_path / f"cache {number}"))
        alone = nbpkg.plan(plan.write_script(tmp_path / f"{number}.sh", number), search=False)
        assert alone.table.loc[0, figures].tolist() == pytest.approx(row[figures].tolist(), rel=1e-12)


@pytest.mark.parametrize("progress", [True, False])
def test_a_cold_cache_and_a_warm_one_show_the_same_bars(dry_runs, capsys, monkeypatch, progress):
    """In a notebook each bar is an output, and nbval counts them."""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    for _ in range(2):
        nbpkg.plan(TINY, search=False, progress=progress)
        assert ("dry runs" in capsys.readouterr().err) == progress
    assert len(dry_runs) == 1


def test_the_worker_is_replaced_after_an_error_and_after_an_interrupt(tmp_path, dry_runs, monkeypatch):
    with pytest.raises(nbpkg.Error, match="LoRA's targets"):
        nbpkg.plan(llama(tmp_path, "--lora-r 4 --lora-target-modules linear_q_proj"), search=False)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ChildProcess, "receive", mock.Mock(side_effect=KeyboardInterrupt))
        nbpkg.plan(TINY, search=False)
    assert nbpkg.plan(llama(tmp_path), search=False).meta["params"] == 6_738_415_616


def test_without_megatron_it_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("NBPKG_CACHE", str(tmp_path / "cache"))  # cached dry runs need no Megatron
    (tmp_path / "megatron.py").write_text("raise ImportError('not installed')")
    program = f"import nbpkg; nbpkg.plan({str(TINY)!r}, search=False)"
    printed = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert "pip install" in printed.stderr.splitlines()[-1]
