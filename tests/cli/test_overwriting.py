"""What may be replaced, what survives a run that does not finish, and how a command ends."""

import errno
import io
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import nbpkg
from nbpkg.cli import main
from nbpkg.cli.models import has_no_weights
from tests.cli.test_outputs import DOUBLE
from tests.results.test_store import SAMPLES

SCRIPT = Path(__file__).parents[2] / "data" / "pretrain_tiny_gpt.sh"
GRID = {"n": [31, 32, 33]}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my.py").write_text("raise SystemExit('the work began')")
    Path("model").mkdir()
    Path("model/config.json").write_text('{"model_type": "llama"}')
    torch.save({}, "ckpt.pt")
    shutil.copy(SAMPLES / "v3" / "plan.json", "plan.json")
    shutil.copy(SCRIPT, "s.sh")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def build():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()), torch.ones(2, 4)


@pytest.mark.parametrize(
    "words",
    [
        "profile my.py:build -o my.py",
        "precision my:build -o my.py",
        "sweep my.py:build -o plan.json",
        "record my.py:build -o ckpt.pt",
        "plan model -o model/config.json",
        "plan s.sh --write-script my.py",
        "plan s.sh --write-script s.sh",
        "report absent.ipynb -o my.py",
    ],
)
def test_a_command_refuses_before_any_work(words, capsys):
    before = contents()
    assert main(words.split()) == 1
    assert "--force" in capsys.readouterr().err and contents() == before


@pytest.mark.parametrize(
    "write",
    [
        lambda path, **options: nbpkg.load(SAMPLES / "v3" / "sweep.json").save(path, **options),
        lambda path, **options: nbpkg.load(SAMPLES / "v3" / "sweep.json").to_csv(path, **options),
        lambda path, **options: nbpkg.sweep(DOUBLE, implementation=abs, grid=GRID, out=path, **options),
        lambda path, **options: nbpkg.record(*build(), path, **options),
    ],
    ids=["save", "to_csv", "sweep", "record"],
)
@pytest.mark.parametrize("path", ["s.sh", "plan.json"])
def test_another_kind_of_file_is_replaced_only_when_asked(write, path):
    before = contents()
    with pytest.raises(nbpkg.Error, match="overwrite=True"):
        write(path)
    assert contents() == before
    write(path, overwrite=True)
    assert contents() != before
    write(path)


def test_init_keeps_an_edited_notebook():
    assert main(["init", "new"]) == main(["init", "new"]) == 0
    (edited := next(Path("new").rglob("*.ipynb"))).write_text("mine")
    assert main(["init", "new"]) == 1 and edited.read_text() == "mine"
    assert main(["init", "new", "--force"]) == 0 and edited.read_text() != "mine"


def stopping(x):
    if Path(f"stop at {len(x)}").exists():
        raise KeyboardInterrupt
    Path(f"ran {len(x)}").touch()
    return x + x


@pytest.mark.parametrize("stop", [31, 33])
def test_a_finished_sweep_survives_an_interrupted_one_which_resumes(stop):
    options = {"implementation": stopping, "grid": GRID, "out": "sweep.json"}
    finished = nbpkg.sweep(DOUBLE, **options, seed=1)
    Path(f"stop at {stop}").touch()
    with pytest.warns(UserWarning, match="sweep.unfinished.json"):
        nbpkg.sweep(DOUBLE, **options)
    assert nbpkg.load("sweep.json") == finished
    for file in [Path(f"stop at {stop}"), *Path().glob("ran *")]:
        file.unlink()
    resumed = nbpkg.sweep(DOUBLE, **options, resume="sweep.json")
    assert len(list(Path().glob("ran *"))) == 34 - stop
    assert resumed.ok and nbpkg.load("sweep.json") == resumed and not Path("sweep.unfinished.json").exists()


def test_a_finished_sweep_survives_a_full_disk(monkeypatch):
    options = {"implementation": stopping, "grid": GRID, "out": "sweep.json"}
    finished, real = nbpkg.sweep(DOUBLE, **options), Path.open

    def full(path, mode="r", *others, **named):
        if mode == "ab":
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, mode, *others, **named)

    monkeypatch.setattr(Path, "open", full)
    with pytest.raises(nbpkg.Error, match="disk is full"):
        nbpkg.sweep(DOUBLE, **options)
    assert nbpkg.load("sweep.json") == finished


def test_an_interrupted_profile_goes_beside_a_finished_one(monkeypatch):
    finished, cut = (nbpkg.load(SAMPLES / "v3" / "profile.json") for _ in range(2))
    finished.save("profile.json")
    cut.meta["interrupted"] = True
    monkeypatch.setattr(nbpkg, "profile", lambda *_, **__: cut)
    with pytest.warns(UserWarning):
        assert main(["profile", f"{__name__}:build", "--force"]) == 1
    assert nbpkg.load("profile.json") == finished and nbpkg.load("profile.unfinished.json") == cut


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("buffering", [0, 2**16])
def test_record_says_that_the_disk_is_full(monkeypatch, buffering):
    full = SimpleNamespace(TemporaryFile=lambda **_: Path("/dev/full").open("r+b", buffering))  # noqa: SIM115
    monkeypatch.setattr("nbpkg.runtime.tensor_store.tempfile", full)
    with pytest.raises(nbpkg.Error, match="disk is full"):
        nbpkg.record(*build(), "step.safetensors")
    assert not Path("step.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "code"),
    [
        (f"sweep tests.cli.test_outputs:DOUBLE --grid n=32 --implementation {__name__}:stopping", 0),
        ("sweep tests.cli.test_outputs:DOUBLE --grid n=32 --implementation torch:abs", 1),
        (f"precision {__name__}:build", 0),
        ("plan s.sh --no-search --write-script tuned.sh", 0),
        ("plan s.sh --no-search --memory-gib 0.0001", 1),
    ],
)
def test_a_command_prints_its_verdict_once_and_exits_by_it(words, code, capsys):
    for _ in range(2):
        assert main([*words.split(), "-o", "out.json"]) == code
        result = nbpkg.load("out.json")
        assert result.ok == (code == 0) and capsys.readouterr().out.count(result.verdict.headline) == 1


def test_only_a_folder_with_no_weights_at_all_is_profiled_with_random_ones():
    assert has_no_weights("model")
    Path("model/pytorch_model.bin").touch()
    assert not has_no_weights("model")


def test_random_weights_are_used_only_when_asked_for():
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 32}
    pytest.importorskip("transformers").GPT2Config(**sizes).save_pretrained("model")
    words = ["record", "model", "--batch", "seq_length=4"]
    assert main(words) == 1 and not Path("recording.safetensors").exists()
    assert main([*words, "--random-weights"]) == 0


def test_an_ascii_terminal_and_a_windows_1252_script_are_no_obstacle(monkeypatch):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    Path("s.sh").write_bytes(SCRIPT.read_bytes() + (comment := "# Müller\n".encode("cp1252")))
    assert main(["plan", "s.sh", "--no-search", "--write-script", "tuned.sh"]) == 0
    assert Path("tuned.sh").read_bytes().endswith(comment)


def test_a_path_in_a_flag_is_not_saved_and_the_loaded_plan_still_copies_the_script():
    Path("s.sh").write_text(
        SCRIPT.read_text().replace("--num-layers", "--spec /home/alice/a/spec.py f --num-layers")
    )
    plan = nbpkg.plan("s.sh", search=False)
    loaded = nbpkg.load(path := plan.save("plan.json"))
    assert "alice" not in path.read_text() and loaded.flags() == plan.flags()
    assert loaded.diff(script="s.sh").copy == plan.diff().copy


def test_a_path_through_a_missing_folder_is_the_file_that_it_leads_to():
    before, result = contents(), nbpkg.load("plan.json")
    for write in (result.save, result.to_csv, lambda path: nbpkg.record(*build(), path)):
        with pytest.raises(nbpkg.Error, match="another kind"):
            write("missing/../my.py")
    assert contents() == before


def test_a_private_file_stays_private():
    Path("plan.json").chmod(0o600)
    assert nbpkg.load("plan.json").save("plan.json").stat().st_mode & 0o777 == 0o600


def test_a_closed_pipe_loses_no_result(monkeypatch):
    def closed(*_, **__):
        raise BrokenPipeError

    monkeypatch.setattr("builtins.print", closed)
    monkeypatch.setattr("os.dup2", lambda *_: None)  # pytest's own output stays open
    assert main(["precision", f"{__name__}:build"]) == 141
    assert nbpkg.load("precision.json").ok
