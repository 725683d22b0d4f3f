"""Run megatron-core without CUDA."""
