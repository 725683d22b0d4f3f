from pathlib import Path

DATA = Path(__file__).parents[2] / "data"
TINY, LLAMA_7B = DATA / "pretrain_tiny_gpt.sh", DATA / "pretrain_llama2_7b.sh"
LLAMA_70B = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
}


def b200_script(model, l, tp, pp, dp, cp=1, seq=4096):  # noqa: E741
    """Returns a script with the settings of SimuMax's dense runs on eight B200s."""
    hidden, ffn, heads, groups = {"llama3-70b": (8192, 28672, 64, 8), "llama3-405b": (16384, 53248, 128, 16)}[
        model
    ]
    return f"""torchrun --nproc_per_node 8 pretrain_gpt.py --num-layers {l} --hidden-size {hidden} \\
        --ffn-hidden-size {ffn} --num-attention-heads {heads} --group-query-attention --num-query-groups {groups} \\
        --seq-length {seq} --tokenizer-type NullTokenizer --vocab-size 128256 --position-embedding-type rope \\
        --swiglu --normalization RMSNorm --disable-bias-linear --untie-embeddings-and-output-weights --bf16 \\
        --attention-dropout 0 --hidden-dropout 0 --no-create-attention-mask-in-dataloader \\
        --cross-entropy-loss-fusion --cross-entropy-fusion-impl te --use-distributed-optimizer --sequence-parallel \\
        --tensor-model-parallel-size {tp} --pipeline-model-parallel-size {pp} --context-parallel-size {cp} \\
        --cp-comm-type a2a --micro-batch-size 1 --global-batch-size {4 * dp}
    """


LLAMA_SHAPE = """--position-embedding-type rope --normalization RMSNorm --swiglu --disable-bias-linear
    --untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0 --make-vocab-size-divisible-by 1"""
ON_ASCEND = (
    "--use-mcore-models --use-flash-attn --use-fused-rmsnorm --use-fused-swiglu --use-fused-rotary-pos-emb"
)
SIZES_OF_7B = (
    "--num-layers 32 --hidden-size 4096 --ffn-hidden-size 11008 --num-attention-heads 32 --vocab-size 32000"
)
SHORT = {
    "tp": "tensor-model-parallel-size",
    "pp": "pipeline-model-parallel-size",
    "cp": "context-parallel-size",
    "ep": "expert-model-parallel-size",
    "mbs": "micro-batch-size",
    "gbs": "global-batch-size",
    "seq": "seq-length",
}


def script(folder, flags, cards=8, **sizes):
    """Writes a script with these flags, of which the last counts, and with sizes under their `SHORT` names."""
    sizes = {"mbs": 1, "gbs": 8, "seq": 4096} | sizes
    words = [*flags.split(), *(f"--{SHORT[name]} {size}" for name, size in sizes.items())]
    launcher = f"torchrun --nproc_per_node {min(cards, 8)} --nnodes {max(cards // 8, 1)}"
    path = folder / "run.sh"
    path.write_text(f"export CUDA_DEVICE_MAX_CONNECTIONS=1\n{launcher} pretrain_gpt.py {' '.join(words)}\n")
    return path


def llama(folder, flags="", cards=8, **sizes):
    """Writes a script for Llama 2 7B on Ascend, with more flags."""
    return script(folder, f"{LLAMA_SHAPE} {ON_ASCEND} {SIZES_OF_7B} --bf16 {flags}", cards, **sizes)
