import gzip

import pytest

import nbpkg
from nbpkg.planning.inputs.log import read_log
from nbpkg.runtime.files import check_output, read_text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((text, each) for text in ("Müller µs", "学习率 ✓") for each in ("utf-8", "utf-8-sig", "utf-16")),
        ("# 学习率：求和", "gbk"),
        ("", "utf-8"),
    ],
)
def test_text_is_read_as_it_was_written(tmp_path, text, encoding):
    (tmp_path / "a").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a", 99) == text


@pytest.mark.parametrize(
    "content", [*(each.encode("cp1252") for each in ("Müller", "(µs)", "données")), "語料".encode("gbk")]
)
def test_other_encodings_are_not_guessed(tmp_path, content):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(nbpkg.Error, match=r"Windows-1252.*UTF-8"):
        read_text(tmp_path / "a", 99)


@pytest.mark.parametrize("read", [read_log, nbpkg.load, nbpkg.load_config])
def test_a_gzipped_file_is_called_that(tmp_path, read):
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"NPU out of memory"))
    with pytest.raises(nbpkg.Error, match="gzip"):
        read(tmp_path / "a.gz")


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_an_input_is_known_under_another_name(tmp_path, link):
    (tmp_path / "a").write_text("mine")
    getattr(tmp_path / "b", link)(tmp_path / "a")
    with pytest.raises(nbpkg.Error, match="one of the inputs"):
        check_output(tmp_path / "b", lambda _: True, inputs=[tmp_path / "a"])


def test_an_empty_file_is_replaced_unless_it_is_in_an_input_folder(tmp_path):
    (empty := tmp_path / "__init__.py").touch()
    check_output(empty, lambda _: False)
    with pytest.raises(nbpkg.Error):
        check_output(empty, lambda _: False, inputs=[tmp_path])
