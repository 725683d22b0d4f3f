#!/bin/bash
# Llama 2 7B on one machine with eight NPUs, in the manner of MindSpeed-LLM's launch scripts.

export CUDA_DEVICE_MAX_CONNECTIONS=1

NPUS_PER_NODE=8
NNODES=1
TP=8
PP=1
MBS=1
GBS=$((16 * NPUS_PER_NODE * NNODES))

MODEL_ARGS=(
    --num-layers 32
    --hidden-size 4096
    --ffn-hidden-size 11008
    --num-attention-heads 32
    --seq-length 4096
    --max-position-embeddings 4096
    --padded-vocab-size 32000
    --position-embedding-type rope
    --normalization RMSNorm
    --swiglu
    --disable-bias-linear
    --untie-embeddings-and-output-weights
    --attention-dropout 0.0
    --hidden-dropout 0.0
)

SPEED_ARGS="
    --bf16 \
    --use-flash-attn \
    --use-fused-rmsnorm \
    --use-fused-swiglu \
    --reuse-fp32-param \
    --sequence-parallel \
    --tensor-model-parallel-size ${TP} \
    --pipeline-model-parallel-size ${PP} \
    --micro-batch-size ${MBS} \
    --global-batch-size ${GBS}
"

torchrun --nproc_per_node $NPUS_PER_NODE --nnodes $NNODES pretrain_gpt.py \
    "${MODEL_ARGS[@]}" $SPEED_ARGS \
    --use-mcore-models --ckpt-format torch --lr 3e-4 --train-iters 5000 \
    --tokenizer-type Llama2Tokenizer --tokenizer-model tokenizer.model --data-path corpus_text_document \
    2>&1 | tee train.log
