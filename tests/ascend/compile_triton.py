"""Compiles group_points' Triton kernel for Ascend910B, down to optimised HIVM IR. The last step needs CANN."""

import re
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from triton._C.libtriton import ir
from triton.backends.ascend import compiler
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from nbpkg.kernels.ops.group_points import on_triton

CHIP = "Ascend910B3"
TOOLS = Path(sysconfig.get_path("purelib"), "ascendnpuir", "bin")
# The table's type, the rows' type, and whether rows are added. Forward moves bits, as integers.
VARIANTS = [
    ("i16", "i16", False),
    ("i32", "i32", False),
    *(("fp32", rows, True) for rows in ("fp32", "fp16", "bf16")),
]


def hivm(table, rows, add, index, height, width):
    signature = {"table": f"*{table}", "indices": f"*{index}", "rows": f"*{rows}"}
    signature |= dict.fromkeys(["C", "N", "K", "total", "tiles"], "i32")
    source = ASTSource(on_triton.move_rows, signature, {"ROWS": height, "CHANNELS": width, "ADD": add})
    backend = compiler.AscendBackend(GPUTarget("npu", CHIP, 0))
    options, context = backend.parse_options({}), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    module = source.make_ir(options, backend.get_codegen_implementation(), backend.get_module_map(), context)
    metadata = dict(vars(options))
    linalg = compiler.ttir_to_linalg(
        compiler.make_ttir(module, metadata, options), metadata, options, named_ops=True
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(linalg)
        stages = [f"--enable-{stage}-compile=true" for stage in ("hfusion", "hivm", "triton-kernel")]
        command = [
            TOOLS / "bishengir-compile",
            "kernel.mlir",
            f"--target={CHIP}",
            *stages,
            f"--save-temps={folder}",
            "-o",
            "kernel",
        ]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        optimised = list(Path(folder).glob("**/*hivm.opt.mlir"))
        if not optimised:
            raise RuntimeError(done.stderr[-2000:])
        return optimised[0].read_text()


def main():
    for channels in (3, 64, 1024):
        height, width = on_triton.tile_shape(channels)
        for index in ("i32", "i64"):
            for variant in VARIANTS:
                code = hivm(*variant, index, height, width)
                assert not re.search(r"memref\.(load|store) .*address_space<gm>", code), (
                    "an element moves alone"
                )
                dense_side = "load_gm_to_ubuf_2d" if variant[2] else "store_ubuf_to_gm_2d"
                assert dense_side in code, "the tile of rows does not move as a whole"
                print(
                    f"{CHIP}: {variant}, {index} indices, tiles of {height} × {width}: compiled", flush=True
                )


if __name__ == "__main__":
    main()
