#!/bin/bash
# A GPT small enough for two CPU processes.
torchrun --nproc_per_node 2 pretrain_gpt.py \
    --num-layers 4 --hidden-size 256 --num-attention-heads 4 --vocab-size 2048 \
    --seq-length 256 --max-position-embeddings 256 --position-embedding-type rope \
    --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0 \
    --micro-batch-size 1 --global-batch-size 8
