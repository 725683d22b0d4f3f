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


def test_a_million_rows(tmp_path):
    header, _, rows = TEXT.partition("\n")
    assert load(tmp_path, f"{header}\n{rows * 250_000}").calls.tolist() == [500_000, 250_000, 250_000]
