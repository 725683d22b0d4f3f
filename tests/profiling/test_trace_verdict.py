"""A trace passes only if it can say where the time goes."""

import pytest

import nbpkg

MATMUL, ALL_REDUCE = "MatMul,AI_CORE,{},900", "hcom_allReduce_,HCCL,{},100"


@pytest.mark.parametrize(
    ("rows", "status", "found"),
    [
        ([MATMUL.format(1.5), ALL_REDUCE.format(902.5)], "pass", []),
        ([MATMUL.format(1.5), "Sort,AI_CPU,902.5,100"], "pass", ["ai_cpu"]),
        ([MATMUL.format(1.5), "Sort,AI_CPU,902.5,1"], "pass", []),
        ([MATMUL.format("N/A"), ALL_REDUCE.format("N/A")], "inconclusive", ["no_start_times"]),
        ([MATMUL.format(1.5), MATMUL.format(9001.5)], "pass", ["mostly_idle"]),
        ([ALL_REDUCE.format(1.5)], "inconclusive", ["no_compute"]),
        (["MatMul,AI_CORE,1.5,0", "Add,AI_CORE,7.5,0"], "inconclusive", ["no_time"]),
    ],
)
def test_a_traces_verdict(tmp_path, rows, status, found):
    path = tmp_path / "kernel_details.csv"
    path.write_text("\n".join(["Name,Accelerator Core,Start Time(us),Duration(us)", *rows, ""]))
    verdict = nbpkg.load(path).verdict
    assert verdict.status == status
    assert [each.code for each in verdict.findings if each.level != "note"] == found
