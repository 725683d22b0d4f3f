import os
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch

from nbpkg import Error
from nbpkg.runtime.tensor_store import DiskCache, SizeLimitError, StoredDict, TensorReader, writing

DTYPES = [torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.uint16, torch.uint64, torch.bool]
TENSORS = [
    *(torch.arange(3).to(dtype) for dtype in DTYPES),
    torch.tensor(2.5),
    torch.zeros(0, 3),
    torch.arange(24.0).view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
    torch.tensor([[1 + 2j, 3], [4, 5j]]).T.conj(),
]


def test_tensors_come_back_as_copies_with_their_dtype_and_layout(tmp_path):
    def check(stored):
        stored["all"][0].zero_()
        for got, tensor in zip(stored["all"], TENSORS, strict=True):
            assert (got.dtype, got.stride(), got.tolist()) == (tensor.dtype, tensor.stride(), tensor.tolist())

    with writing(tmp_path / "file") as writer:
        stored = StoredDict(writer)
        stored["all"], stored["again"] = TENSORS, TENSORS[0].clone()
        check(stored)
    with closing(TensorReader(tmp_path / "file")) as stored.store:
        assert len(list(map(stored.store.verify, stored.store.names))) == len(TENSORS)
        check(stored)


def test_a_file_over_its_limit_is_not_written(tmp_path):
    with pytest.raises(SizeLimitError), writing(tmp_path / "file", 1000) as writer:
        writer.put(torch.ones(1000))
    assert not list(tmp_path.iterdir())


def test_any_damaged_byte_of_an_entry_is_a_miss(tmp_path):
    cache = DiskCache(tmp_path, ".entry")
    cache.write("key", "text", [np.arange(4, dtype=np.uint8)])
    (path,) = tmp_path.iterdir()
    data = path.read_bytes()
    assert cache.read("key")[1][0].tolist() == [0, 1, 2, 3] and cache.read("other") is None
    for at in range(len(data)):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        assert cache.read("key") is None


def test_eviction_takes_the_least_recently_used_entries_and_no_other_file(tmp_path):
    cache = DiskCache(tmp_path, ".entry", max_bytes=2500)
    (tmp_path / "notes.txt").write_text("x" * 5000)
    for key in "ab":
        cache.write(key, key * 1000)
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    cache.read("a")
    cache.write("c", "c" * 1000)
    cache.write("d", "d" * 3000)
    assert [key for key in "abcd" if cache.read(key)] == ["a", "c"] and (tmp_path / "notes.txt").exists()


def test_a_bad_size_setting_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("NBPKG_CACHE_GIB", "lots")
    with pytest.raises(Error, match="NBPKG_CACHE_GIB"):
        DiskCache(tmp_path, ".entry").write("key", "text")


def test_the_cache_imports_no_torch(tmp_path):
    script = (
        "import pathlib, sys; from nbpkg.runtime.tensor_store import DiskCache\n"
        "cache = DiskCache(pathlib.Path(sys.argv[1]), '.entry'); cache.write('key', 'text')\n"
        "assert cache.read('key') == ('text', []) and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
