"""The real MindSpeed-LLM, from the checkouts that `make test-mindspeed` is given."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nbpkg.runtime.processes import LOOPBACK, end_process

CHECKOUTS = {"MINDSPEED_LLM": "pretrain_gpt.py", "MINDSPEED": "mindspeed", "MEGATRON_LM": "megatron/training"}
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not all(map(os.environ.get, CHECKOUTS)),
        reason=f"needs the checkouts that {', '.join(CHECKOUTS)} name: see `make test-mindspeed`",
    ),
]

# A small model, and what has no default. Gradient-accumulation fusion and dropout are on, as by default.
REQUIRED = """--num-layers 2 --hidden-size 128 --ffn-hidden-size 256 --num-attention-heads 4 --seq-length 64
    --max-position-embeddings 64 --micro-batch-size 2 --train-iters 100 --lr 1e-3 --mock-data
    --tokenizer-type NullTokenizer --vocab-size 511 --transformer-impl local --no-one-logger"""
# What nearly all of its example scripts have.
LLAMA = """--bf16 --position-embedding-type rope --use-fused-rotary-pos-emb --swiglu
    --use-fused-swiglu --normalization RMSNorm --use-fused-rmsnorm --disable-bias-linear --no-masked-softmax-fusion
    --untie-embeddings-and-output-weights --group-query-attention --num-query-groups 2 --attention-softmax-in-fp32"""
MCORE = f"--use-mcore-models --use-flash-attn {LLAMA}"
SHARDED = f"{MCORE} --use-distributed-optimizer"
MOE = "--num-experts 4 --moe-router-topk 2 --moe-aux-loss-coeff 0.01 --moe-token-dispatcher-type alltoall_seq"
RECOMPUTE = "--recompute-granularity full --recompute-method block --recompute-num-layers 1"
SPECS = "--spec mindspeed_llm.tasks.models.spec"
DEEPSEEK = f"""{SPECS}.deepseek_spec layer_spec --multi-latent-attention --num-query-groups 4 --kv-channels 16
    --qk-pos-emb-head-dim 16 --qk-head-dim 32 --q-lora-rank 32 --kv-lora-rank 32 --v-head-dim 32 --qk-layernorm
    --mla-fa-without-pad --moe-grouped-gemm --first-k-dense-replace 1 --moe-layer-freq 1 --n-shared-experts 1
    --moe-ffn-hidden-size 64 --moe-router-score-function sigmoid --moe-router-enable-expert-bias --seq-aux
    --norm-topk-prob --moe-router-load-balancing-type none --mtp-num-layers 1 --mtp-mem-efficient-logits"""
QWEN = f"{SPECS}.qwen3_spec layer_spec --qk-layernorm --recompute-activation-function --recompute-norm"
JOBS = {  # ranks and flags
    "default": (1, "--use-mcore-models"),
    "llama": (1, MCORE),
    "overlapped-reduction": (2, f"{SHARDED} --overlap-grad-reduce"),
    "reuse-fp32-param": (1, f"{MCORE} --reuse-fp32-param"),
    "reuse-fp32-param-distributed-optimizer": (1, f"{SHARDED} --reuse-fp32-param"),
    "reuse-fp32-param-overlapped": (
        2,
        f"{SHARDED} --reuse-fp32-param --overlap-grad-reduce --overlap-param-gather",
    ),
    "moe": (1, f"{MCORE} {MOE}"),
    "moe-grouped-gemm": (1, f"{MCORE} {MOE} --moe-grouped-gemm --gemm-gradient-accumulation-fusion"),
    "mtp": (1, f"{MCORE} --mtp-num-layers 1"),
    "packing": (1, f"{MCORE} --reset-attention-mask"),
    "tp2": (2, f"{MCORE} --tensor-model-parallel-size 2"),
    "recompute-sequence-parallel": (
        2,
        f"{SHARDED} --tensor-model-parallel-size 2 --sequence-parallel {RECOMPUTE}",
    ),
    "deepseek": (1, f"{SHARDED} {MOE} {DEEPSEEK} {RECOMPUTE} --reuse-fp32-param --reset-attention-mask"),
    "chunked-loss": (1, f"{SHARDED} {QWEN} --loss-compute-mode chunk --loss-chunk-size 32"),
    "legacy": (1, "--use-legacy-models --ckpt-format torch"),
    "legacy-llama": (1, f"--use-legacy-models --ckpt-format torch {LLAMA}"),
}


@pytest.fixture(scope="module")
def checkouts():
    folders = {name: Path(os.environ[name]).expanduser().resolve() for name in CHECKOUTS}
    for name, inside in CHECKOUTS.items():
        if not (folders[name] / inside).exists():
            pytest.fail(f"{name} names {folders[name]}, which has no {inside}", pytrace=False)
    return folders


def run_job(checkouts, device, folder, ranks, flags):
    """Returns each rank's outcomes, and prints the measured peak."""
    path = [Path(__file__).parents[2], *checkouts.values(), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "PYTHONPYCACHEPREFIX": str(folder.parent / "bytecode"),  # nothing is written to the checkouts
        "TORCH_EXTENSIONS_DIR": str(folder.parent / "extensions"),  # MindSpeed-LLM may delete this folder
        "CUDA_DEVICE_MAX_CONNECTIONS": "1",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "WORLD_SIZE": str(ranks),
        **LOOPBACK,
    }
    command = [sys.executable, "-m", "tests.mindspeed.checks", folder, *f"{REQUIRED} {flags}".split()]
    logs, processes = [folder / f"{rank}.log" for rank in range(ranks)], []
    try:
        for rank, log in enumerate(logs):
            place = "cpu" if device == "cpu" else f"npu:{rank}"
            env = os.environ | settings | {"RANK": str(rank), "LOCAL_RANK": str(rank), "NBPKG_DEVICE": place}
            with log.open("w") as file:
                processes.append(
                    subprocess.Popen(
                        command, cwd=folder, env=env, stdin=subprocess.PIPE, stdout=file, stderr=file
                    )
                )
        codes = [process.wait(1800) for process in processes]
    finally:
        for process in processes:
            end_process(process)
    assert not any(codes), "\n".join(log.read_text()[-3000:] for log in logs)
    print(*(line for line in logs[0].read_text().splitlines() if line.startswith("training peak over")))
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


@pytest.mark.parametrize("name", JOBS)
def test_job(name, checkouts, card, tmp_path):
    ranks, flags = JOBS[name]
    has_legacy = (checkouts["MINDSPEED_LLM"] / "mindspeed_llm/legacy/model/gpt_model.py").exists()
    if "--use-legacy-models" in flags and not has_legacy:
        pytest.skip("this release has no legacy model; v2.2.0 is the last with one")
    device = "npu" if card.type == "npu" else "cpu"
    if device == "npu" and torch.npu.device_count() < ranks:
        pytest.skip(f"needs {ranks} NPUs")
    for outcomes in run_job(checkouts, device, tmp_path, ranks, flags):
        failures = [f"{check}: {outcome}" for check, outcome in outcomes.items() if outcome != "held"]
        assert not failures, "\n".join(failures)
