"""Training logs, written with the layouts of Megatron's own print statements."""

import json
import textwrap
import time

import pytest

import nbpkg
from nbpkg.planning.inputs import log
from nbpkg.planning.inputs.log import read_log

MIB = 2**20
OUT_OF_MEMORY = (
    "[rank3]: RuntimeError: NPU out of memory. Tried to allocate 1.00 GiB (NPU 3; 60.97 GiB total)\n"
)
LOADED = "  successfully loaded checkpoint from ./ckpt [ t 1/2, p 1/2 ] at iteration {}\n"


def dump(title="arguments", **arguments):
    lines = [f"  {name} {'.' * (48 - len(name))} {value}\n" for name, value in sorted(arguments.items())]
    return f"{'-' * 24} {title} {'-' * 24}\n{''.join(lines)}{'-' * 20} end of {title} {'-' * 21}\n"


def step(iteration, ms, skipped=0):
    return (
        f" [2025-03-01 10:00:00] iteration {iteration:8d}/{2000:8d} | consumed samples: {64 * iteration:12d} |"
        f" elapsed time per iteration (ms): {ms:.1f} | learning rate: 1.250000E-06 | global batch size: {64:5d} |"
        f" lm loss: 1.1E+01 | loss scale: 1.0 | number of skipped iterations: {skipped:3d} |"
        " number of nan iterations:   0 |\n"
    )


def memory(rank, iteration, held, peak):
    return (
        f"[Rank {rank}] (after {iteration} iterations) memory (MB) | allocated: {held} | max allocated: {peak}"
        " | reserved: 60000.0 | max reserved: 60000.0\n"
    )


DUMP = dump(
    world_size=8, num_layers=32, encoder_num_layers=7, seq_length=4096, hidden_size=None, log_interval=1
)
REPORTS = (
    step(1, 9000)
    + memory(4, 1, 100.5, 400.0)
    + memory(0, 1, 200.25, 300.0)
    + step(2, 1010)
    + step(3, 1500)
    + step(4, 1000)
)
RUN = DUMP + REPORTS
EXPECTED = {
    "name": "train.log",
    "held_bytes": 200 * MIB + MIB // 4,
    "first_step_peak_bytes": 400 * MIB,
    "peak_bytes": None,
    "ranks": [0, 4],
    "step_ms": 1010.0,
    "steps": 4,
    "resumed": False,
    "before_update": False,
    "out_of_memory": False,
    "error": "",
    "arguments": {"world-size": "8", "num-layers": "32", "seq-length": "4096", "global-batch-size": "64"},
}
OTHER = step(1, 50) + memory(0, 1, 900.0, 999.0) + memory(6, 1, 900.0, 999.0) + step(2, 5) + OUT_OF_MEMORY


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "train.log").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_log(tmp_path / "train.log")

    return read


FORMS = {
    "plain": RUN,
    "torchrun": "".join(f"[default0]:{line}" for line in RUN.splitlines(True)),
    "timestamps": "".join(f"2025-03-01T10:00:00.123Z 0: {line}" for line in RUN.splitlines(True)),
    "colours": RUN.replace("allocated: ", "allocated: \x1b[1;32m").replace(" |", "\x1b[0m |"),
    "run together": DUMP + REPORTS.replace("\n", ""),
    "crlf": RUN.replace("\n", "\r\n"),
    "pasted from a browser": RUN.replace(" ", "\xa0"),
    "utf-16": RUN.encode("utf-16"),
    "stray bytes": b"\xe6\x95\0\xff\n" + RUN.encode() + "完成".encode("gb18030"),
    "each line twice": "".join(2 * line for line in RUN.splitlines(True)),
    "cut short": RUN + step(5, 1000).partition("00.0 |")[0],
    "after another run": dump(world_size=16, micro_batch_size=2) + OTHER + RUN,
    "wrapped at spaces": DUMP + textwrap.fill(REPORTS, 120),
    "after a traceback that it survived": DUMP + "Traceback (most recent call last):\n" + REPORTS,
    "mindspeed's title": OTHER + RUN.replace(" arguments ", " MindSpeed-LLM Arguments "),
    "saving": RUN
    + memory(0, 4, 900, 999).replace("after 4 iterations", "after save_checkpoint for iteration 4"),
}


@pytest.mark.parametrize("form", FORMS)
def test_one_run_in_any_form(read, form):
    assert json.loads(json.dumps(read(FORMS[form]))) == EXPECTED


@pytest.mark.parametrize("before", [OTHER, REPORTS])
def test_the_last_run_on_a_node_that_prints_no_arguments(read, before):
    assert read(before + REPORTS) == EXPECTED | {"arguments": {"global-batch-size": "64"}}


def test_newer_megatron_reports_twice_and_its_second_time_includes_warm_up(read):
    found = read(step(1, 9000) + memory(0, 1, 20, 30) + step(2, 5000) + memory(0, 2, 20, 45) + step(3, 1000))
    assert (found["first_step_peak_bytes"], found["peak_bytes"], found["step_ms"]) == (
        30 * MIB,
        45 * MIB,
        1000,
    )


@pytest.mark.parametrize(
    ("before", "iteration", "after", "is_first", "resumed"),
    [
        (LOADED.format(1000), 1001, "", True, True),
        (LOADED.format(1234), 1235, "", True, True),
        (LOADED.format(0), 1, "", True, False),
        (dump(log_interval=1), 1235, "", True, True),
        (step(1235, 9), 1235, step(1236, 1), True, True),
        ("", 1001, "", True, True),
        (step(1, 9, skipped=1) + step(2, 9, skipped=1) + step(3, 9), 3, "", True, False),
        (dump(log_interval=10), 10, "", False, False),
        (step(10, 9), 10, step(20, 1), False, False),
        (LOADED.format(1000), 1010, "", False, True),
        (step(499, 1) + step(500, 1), 500, step(501, 1), False, False),
    ],
)
def test_which_report_is_of_a_first_step(read, before, iteration, after, is_first, resumed):
    found = read(before + memory(0, iteration, 1, 2) + after)
    peaks = found["first_step_peak_bytes"], found["peak_bytes"]
    assert peaks == ((2 * MIB, None) if is_first else (None, 2 * MIB)) and found["resumed"] == resumed


def test_reports_from_before_any_update_count_only_if_there_are_no_others(read):
    overflowed = step(1, 9, skipped=1) + memory(0, 1, 1, 2)
    keys = ("before_update", "held_bytes", "first_step_peak_bytes", "peak_bytes", "resumed")
    for text in (overflowed, step(10, 9, skipped=10) + memory(0, 10, 1, 2) + step(20, 9, skipped=3)):
        assert [*map(read(text).get, keys)] == [True, MIB, 2 * MIB, None, False]
    found = read(overflowed + step(2, 9) + memory(0, 2, 3, 4))
    assert [*map(found.get, keys)] == [False, 3 * MIB, 4 * MIB, None, False]


def test_lines_wrapped_at_any_column(read):
    for width in range(60, 140):
        lines = [line[at : at + width] for line in RUN.splitlines() for at in range(0, len(line), width)]
        assert read("\n".join(lines)) == EXPECTED
    with pytest.raises(nbpkg.Error, match="cut or mixed"):
        read(RUN.replace("max allocated: ", "max allocated: 1\n[default0]:"))


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("Traceback (most recent call last):\n  File 'a.py'\nAssertionError", "an error"),
        ("Segmentation fault (core dumped)", "an error"),
        ("  exitcode  : -9 (pid: 12)\n  traceback : Signal 9 (SIGKILL) received by PID 12", "killed"),
        ("slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.0 cgroup.", "killed"),
        ("run.sh: line 9: 4242 Killed     torchrun", "killed"),
    ],
)
def test_other_bad_endings(read, ending, words):
    for text in (RUN + ending, RUN + ending + step(5, 1000), DUMP + ending):
        assert words in read(text)["error"] and not read(text)["out_of_memory"]


def test_an_fsdp2_log_has_the_highest_peak_so_far(read):
    lines = [f"{step(n, 9).rstrip()} max_memory_allocated(GB): {gib} |\n" for n, gib in [(1, 19), (2, 19.5)]]
    found = read("".join(lines))
    assert (found["first_step_peak_bytes"], found["peak_bytes"]) == (19 * 2**30, 19.5 * 2**30)
    assert found["held_bytes"] is None and found["arguments"]["backend"] == "fsdp2"


@pytest.mark.parametrize(
    "error",
    [
        OUT_OF_MEMORY,
        "torch.OutOfMemoryError: CUDA out of memory. Tried to",
        "EL0004: Failed to allocate memory.",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED",
        OUT_OF_MEMORY.replace("of mem", "of me\nm"),
        "include/alloc.h:178 NCCL WARN Cuda failure 'out of memory'",
        "NCCL WARN Cuda failure 2 'out of memory'",
        "NCCL WARN Failed to CUDA calloc 6291456 bytes",
        "alloc device memory failed, runtime result = 207001[FUNC:ReportCallError]",
        "NPU function error: aclrtMalloc, error code is 207001",
        "Call rtMalloc fail, purpose: page caching, type = 2",
    ],
)
def test_running_out_of_memory(read, error):
    assert read(RUN + error) == EXPECTED | {"out_of_memory": True}
    assert read(RUN + error + step(5, 1000))["out_of_memory"] and read(error + step(1, 9))["out_of_memory"]
    assert "out-of-memory" in read(DUMP + error + REPORTS)["error"]
    found = read(RUN + DUMP + error)
    assert found["out_of_memory"] and (found["held_bytes"], found["steps"], found["ranks"]) == (None, 0, [])


@pytest.mark.parametrize("text", ["", "hello", DUMP, RUN + DUMP, "host out of memory", b"\x8b\x08\0"])
def test_a_file_with_nothing_to_read(read, text):
    with pytest.raises(nbpkg.Error, match=r"last run in train\.log has no report of memory"):
        read(text)


def test_a_missing_file_and_one_over_the_limit(read, tmp_path, monkeypatch):
    with pytest.raises(nbpkg.Error, match="Cannot read"):
        read_log(tmp_path / "absent.log")
    monkeypatch.setattr(log, "MAX_BYTES", MIB)
    with pytest.raises(nbpkg.Error, match="limit of 1 MiB"):
        read(" " * (MIB + 1))


def test_a_long_log_is_read_quickly(read):
    text = RUN + "-" * MIB + "a" * MIB + "".join(step(n, 1000) for n in range(5, 30_001))
    start = time.process_time()
    assert read(text)["steps"] == 30_000 and time.process_time() - start < 5
