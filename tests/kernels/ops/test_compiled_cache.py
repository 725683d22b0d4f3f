import ctypes

import numba
import pytest

from nbpkg.kernels.ops.group_points.threads import abort, compile_kernel

DAMAGE = {
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    "zeroed within": lambda content: content[:200] + bytes(200) + content[400:],
}


def aborting(task):
    abort(task)


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_compiled_again_and_cached_again(tmp_path, monkeypatch, suffix, damage):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    compile_kernel(aborting, "trial")
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    for hits in (0, 1):
        kernel, word = compile_kernel(aborting, "trial"), ctypes.c_int64(0)
        kernel.ctypes(ctypes.addressof(word))
        assert (word.value, kernel.cache_hits) == (1, hits)
