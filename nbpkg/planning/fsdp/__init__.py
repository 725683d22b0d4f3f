"""Plans for FSDP2: a transformers model under torch's own `fully_shard`, on fake tensors."""
