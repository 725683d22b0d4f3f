"""Scripts with the settings of runs on real cards, against the figures that were published for those.

The Ascend figures are MindSpeed-LLM's, and the B200's SimuMax's. `make bench` holds plans to all of them.
"""

import pytest

import nbpkg
from tests.planning.files import b200_script, llama

VIRTUAL = (
    "--sequence-parallel --num-layers-per-virtual-pipeline-stage 2 --enable-recompute-layers-per-pp-rank"
)
GROUPED = "--group-query-attention --num-query-groups"
MEMORY = {
    "virtual stages, one layer recomputed": (
        f"{VIRTUAL} --recompute-granularity full --recompute-method block --recompute-num-layers 1",
        {"tp": 2, "pp": 4, "gbs": 32},
        (15186, 17955),
    ),
    "swapped attention": (
        f"{VIRTUAL} --swap-attention --recompute-num-layers 1 --reuse-fp32-param --use-distributed-optimizer",
        {"tp": 2, "pp": 4, "gbs": 32},
        (13517, 13767),
    ),
    "hybrid context": (
        f"--num-layers 8 {GROUPED} 4 --sequence-parallel --context-parallel-algo hybrid_cp_algo "
        "--ulysses-degree-in-cp 2 --kv-head-repeat-before-uly-alltoall --reuse-fp32-param --use-distributed-optimizer "
        "--recompute-activation-function --recompute-activation-function-num-layers 1",
        {"tp": 2, "cp": 4, "seq": 32768, "gbs": 16},
        (6741, 11480),
    ),
    "experts with a capacity, and a layer list": (
        f"--num-layers 6 --num-layer-list 1,2,2,1 --ffn-hidden-size 14336 {GROUPED} 8 --num-experts 8 "
        "--moe-token-dispatcher-type alltoall --moe-expert-capacity-factor 0.5 --moe-pad-expert-input-to-capacity "
        "--use-distributed-optimizer --recompute-activation-function --make-vocab-size-divisible-by 128",
        {"pp": 4, "ep": 2, "gbs": 16},
        (25221, 25669),
    ),
    "latent attention, no-op layers and multi-token prediction": (
        "--num-layers 4 --noop-layers 2,3 --hidden-size 7168 --ffn-hidden-size 18432 --num-attention-heads 128 "
        "--vocab-size 129280 --multi-head-latent-attention --qk-layernorm --q-lora-rank 1536 --kv-lora-rank 512 "
        "--num-experts 16 --moe-router-topk 8 --moe-intermediate-size 2048 --n-shared-experts 1 --moe-grouped-gemm "
        "--first-k-dense-replace 1 --moe-token-dispatcher-type alltoall --mtp-num-layers 1 --recompute-mtp-layer "
        "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1 --reuse-fp32-param "
        "--use-distributed-optimizer",
        {"pp": 2, "ep": 4},
        (20536, 22651),
    ),
}


@pytest.mark.parametrize("name", MEMORY)
def test_memory_on_ascend(name, tmp_path):
    flags, sizes, (held_mib, first_step_peak_mib) = MEMORY[name]
    row = nbpkg.plan(llama(tmp_path, flags, **sizes), search=False).table.iloc[0]
    assert row.held_bytes / 2**20 == pytest.approx(held_mib, rel=0.005)
    assert row.first_step_peak_bytes / 2**20 == pytest.approx(first_step_peak_mib, rel=0.03)


def test_lora_on_one_card(tmp_path):
    lora = "--lora-r 16 --lora-target-modules linear_qkv linear_proj linear_fc1 linear_fc2"
    plan = nbpkg.plan(llama(tmp_path, lora, cards=1), search=False)
    assert plan.table.held_bytes[0] / 2**20 == pytest.approx(13432, rel=0.005) and plan.ok


def test_a_long_context_on_b200s(tmp_path):
    (tmp_path / "a.sh").write_text(b200_script("llama3-70b", l=12, tp=2, cp=4, pp=1, dp=1, seq=131072))
    assert nbpkg.plan(tmp_path / "a.sh", search=False).table.peak_bytes[0] / 2**30 == pytest.approx(
        112.67, rel=0.01
    )


def test_throughput_on_an_atlas_900_a2(tmp_path):
    flags = "--use-distributed-optimizer --overlap-grad-reduce --no-gradient-accumulation-fusion"
    row = nbpkg.plan(llama(tmp_path, flags, pp=2, gbs=256), search=False).table.iloc[0]
    assert row.tokens_per_s / 8 == pytest.approx(4200, rel=0.05)
