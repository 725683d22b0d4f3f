"""What a block is, and where Megatron's blocks lie. Data only."""
