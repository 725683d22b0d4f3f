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
