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
