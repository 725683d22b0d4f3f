"""The file beside this one is made up, in the format that torch_npu.profiler writes."""

import csv
import io
from pathlib import Path

import pytest

import nbpkg

SAMPLE = Path(__file__).with_name("kernel_details.csv")
TEXT = SAMPLE.read_text()


def saved(separator=",", number=str):
    rows, out = list(csv.reader(io.StringIO(TEXT))), io.StringIO()
    for row in rows[1:]:
        row[4:6] = "1.735E+15", number(float(row[5]))
    csv.writer(out, delimiter=separator).writerows(rows)
    return out.getvalue()


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    return nbpkg.load(tmp_path / "a.csv").table


def test_known_values():
    table = nbpkg.load(SAMPLE).table[["operator", "shapes", "calls", "time_ms"]]
    assert table.to_numpy().tolist() == [
        ["MatMulV2", "8,16;16,32", 2, 2.0],
        ["hcom_allReduce_", "", 1, 0.5],
        ["Add", "8,32;32", 1, 0.00225],
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize(
    "text",
    [
        TEXT.replace("Block Num", "Block Dim").replace("Duration(us)", " duration (us)"),
        "第 3 步\n\n" + saved() + ",,,,,,,,\r\n",
        TEXT + TEXT.splitlines()[0] + "\n,Total,,,,2502.25,,,\n",
        saved(number="{:,.2f}".format),
        saved(";", lambda x: f"{x:_.2f}".replace(".", ",").replace("_", ".")),
        saved("\t", lambda x: str(x).replace(".", ",")),
    ],
    ids=["2.7.1", "titled", "with a total", "thousands", "German", "tabs"],
)
def test_as_spreadsheets_save_it(tmp_path, text, encoding):
    assert load(tmp_path, text, encoding).equals(nbpkg.load(SAMPLE).table)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT.replace("749.5", "oops"), "Line 4 .* 'oops'"),
        (TEXT[:-25], "Line 5"),
        ("a,b\n1,2\n", "no header"),
        (TEXT.splitlines()[0], "no kernels"),
        (saved("\t", lambda x: "1,250"), "decimal comma or"),
    ],
    ids=range(5),
)
def test_what_cannot_be_read_says_why(tmp_path, text, message):
    with pytest.raises(nbpkg.Error, match=message):
        load(tmp_path, text)


@pytest.mark.parametrize(
    "ending",
    [
        ",求和,,,,2502.25,,,\n",
        "Summe,,,,,2502.25,,,\n",
        ",Total,,,,2502.25,,,\n,Average,,,,625.56,,,\n",
        ",,Somme,,6.94E+15,2502.25,197.5,80,\n,,Moyenne,,1.735E+15,625.56,49.4,20,\n",
    ],
    ids=range(4),
)
def test_totals_in_any_language_are_no_kernels(tmp_path, ending):
    assert load(tmp_path, TEXT + ending).equals(nbpkg.load(SAMPLE).table)


def test_with_only_names_a_total_is_known_or_refused(tmp_path):
    text = "Name,Duration(us)\na,1000\nb,3000\n"
    assert load(tmp_path, text + "Total,4000\nAverage,2000\n").time_ms.sum() == 4
    with pytest.raises(nbpkg.Error, match=r"Summe.*the sum"):
        load(tmp_path, text + "Summe,4000\n")


def test_a_trace_cut_anywhere_in_its_last_row_is_refused(tmp_path):
    for length in range(TEXT.rindex("\n0,") + 2, len(TEXT) - 1):
        with pytest.raises(nbpkg.Error, match="truncated"):
            load(tmp_path, TEXT[:length])
    assert load(tmp_path, TEXT.rstrip()).equals(nbpkg.load(SAMPLE).table)


def test_a_tsv_file(tmp_path):
    (tmp_path / "a.tsv").write_text(saved("\t"))
    assert nbpkg.load(tmp_path / "a.tsv").table.equals(nbpkg.load(SAMPLE).table)


def test_windows_1252_is_named(tmp_path):
    with pytest.raises(nbpkg.Error, match="Windows-1252"):
        load(tmp_path, TEXT.replace("(us)", "(µs)"), "cp1252")


@pytest.mark.slow
def test_a_million_rows(tmp_path):
    header, _, rows = TEXT.partition("\n")
    assert load(tmp_path, f"{header}\n{rows * 250_000}").calls.tolist() == [500_000, 250_000, 250_000]


MSPROF = "Device_id,Op Name,OP Type,Task Type,Task Start Time(us),Task Duration(us),Task Wait Time(us)\n"
# Name, type, core, start and duration, in ms. Compute covers 0-5 and 12-14, and communication 4-10.
STEP = [
    ("mm1", "MatMulV2", "AI_CORE", 0, 4),
    ("trans_TransData_1", "TransData", "AI_VECTOR_CORE", 3, 2),
    ("hcom_allReduce__1_0_1", "hcom_allReduce_", "COMMUNICATION", 4, 3),
    ("AivKernel", "hcom_allReduce_", "COMMUNICATION", 4, 3),
    ("allgatherAicpuKernel", "allgatherAicpuKernel", "AI_CPU", 7, 3),
    ("hcom_allGather__1_1_1", "hcom_allGather_", "HCCL", 8, 2),
    ("aclnnSort", "Sort", "AI_CPU", 12, 1),
    ("mm2", "TransposeBatchMatMul", "AI_CORE", 13, 1),
]


def trace(tmp_path, rows, devices=(0,), clock="{:.3f}\t".format):
    lines = [
        f"{device},{name},{kind},{core},{clock(1735e12 + 0.5 + start * 1e3)},{ms * 1e3},0\n"
        for device in devices
        for name, kind, core, start, ms in rows
    ]
    (tmp_path / "op_summary_1.csv").write_text(MSPROF + "".join(lines))
    return nbpkg.load(tmp_path / "op_summary_1.csv")


def test_an_op_summary_reads_as_kernel_details_does(tmp_path):
    header = MSPROF.strip() + ",Block Dim,Input Shapes\n"
    assert load(tmp_path, header + TEXT.partition("\n")[2] + header).equals(nbpkg.load(SAMPLE).table)


def test_each_moment_counts_once(tmp_path):
    result = trace(tmp_path, STEP[::-1])
    for figures in (
        "compute 7 ms",
        "communication 5 ms",
        "idle 2 ms",
        "1 ms (7%): Sort",
        "2 ms (14%): TransData",
    ):
        assert figures in repr(result)
    times = result.table.set_index("operator").time_ms
    assert times.filter(regex="hcom|Kernel").to_dict() == {"hcom_allReduce_": 3, "hcom_allGather_": 2}
    assert nbpkg.load(result.save(tmp_path / "saved.json")) == result


def test_a_task_without_its_collective_stays_as_communication(tmp_path):
    result = trace(tmp_path, [STEP[0], STEP[2], STEP[4]])
    assert "communication 6 ms" in repr(result) and "AI_CPU" not in repr(result)
    assert "allgatherAicpuKernel" in set(result.table.operator)


def test_devices_do_not_hide_each_other(tmp_path):
    assert "28 ms, summed over 2 devices: compute 14 ms" in repr(trace(tmp_path, STEP, devices=(0, 1)))


@pytest.mark.parametrize("clock", ["{:.5E}".format, "{:.0f}".format, lambda _: "N/A"])
def test_rounded_start_times_give_no_idle_time(tmp_path, clock):
    result = trace(tmp_path, STEP, clock=clock)
    assert "compute 8 ms (62%), communication 5 ms (38%)" in repr(result)
    assert result.verdict.status == "inconclusive"


def test_a_wait_for_a_peer_is_not_called_the_slowest_kernel(tmp_path):
    result = trace(tmp_path, [*STEP, ("hcom_broadcast__1_2_1", "hcom_broadcast_", "HCCL", 14, 86)])
    assert "hcom_broadcast_ lasts 86 ms (86%), and probably waits for another rank" in repr(result)
    assert "that computes is MatMulV2" in result._repr_html_()
    legend = [text.get_text() for text in result.plot().get_legend().get_texts()]
    assert legend == ["compute", "communication", "format conversion", "on AI_CPU"]


def test_what_the_trace_cannot_show_is_said(tmp_path):
    verdict = repr(trace(tmp_path, [("MatmulAllReduce", "N/A", "N/A", 0, 1)]))
    assert "time on AI_CPU is unknown" in verdict and "fuse communication with compute" in verdict


def test_a_trace_saved_without_its_times_still_opens(tmp_path):
    result = nbpkg.load(SAMPLE)
    del result.meta["trace"]
    assert "MatMulV2 takes 80%" in nbpkg.load(result.save(tmp_path / "old.json"))._repr_html_()
