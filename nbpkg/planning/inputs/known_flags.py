"""What each flag of Megatron and MindSpeed-LLM means for a plan. A flag that is in no list is reported."""

import re


def _any_of(names: str) -> re.Pattern[str]:
    return re.compile("|".join(names.split()))


# A strategy sets these anew.
SEARCHED = _any_of("""
    (tensor|pipeline|expert)-model-parallel-size sequence-parallel micro-batch-size use-distributed-optimizer
    recompute-(granularity|method|num-layers|activations|modules) decoder-(first|last)-pipeline-num-layers
    num-layer-list""")
# Layouts that no strategy has. They are reported, and a copy of the script drops them.
OTHER_LAYOUTS = _any_of("""
    num-layers-per-virtual-pipeline-stage? num-virtual-stages-per-pipeline-rank context-parallel-size noop-layers
    expert-tensor-parallel-size pipeline-model-parallel-layout schedules-method enable-recompute-layers-per-pp-rank
    recompute-in-(advance|bubble) moe-fb-overlap tp-(2d|x|y) moe-tp-extend-ep""")
# These change neither memory nor time to speak of.
FREE = _any_of("""
    lr(-.*)? min-lr weight-decay clip-grad adam-.* init-method-std seed (initial-|min-)?loss-scale(-window)?
    train-(iters|samples) (eval|log|save|load|exit|tensorboard|wandb|tokenizer|data|ckpt|profile)(-.*)?
    no-(load|save)-.* split (vocab|merge)-file handler-name (num-)?workers mock-data finetune dataloader-type
    distributed-.* use-mcore-models transformer-impl no-shared-storage manual-gc(-interval)? disable-gloo-group
    model-type-hf enable-(hf2mg|mg2hf)-convert hf-cfg-dir (norm|layernorm)-epsilon rotary-(base|percent) rope-.*
    beta-(fast|slow) (low|high)-freq-factor (short|long)-(factor|mscale) original-.* longrope-.* use-glm-rope
    moe-(aux|z)-loss-coeff moe-router-(load-balancing-type|topk-scaling-factor|score-function|num-groups)
    moe-router-(group-topk|pre-softmax|enable-expert-bias) norm-topk-prob seq-aux fix-router add-rmsnorm-offset
    context-parallel-algo no-masked-softmax-fusion no-gradient-accumulation-fusion no-bias-dropout-fusion
    use-fused-rotary-pos-emb no-check-for-nan-in-loss-and-grad accumulate-allreduce-grads-in-fp32
    no-create-attention-mask-in-dataloader overlap-param-gather""")
# These add or remove parameters that a plan does not count.
STRUCTURAL = _any_of("""
    mtp-num-layers enable-(dsa-indexer|mhc) o-lora-rank num-zero-experts post-norm linear-.* mamba-.* kv-compress
    full-attention-interval add-output-layer-bias no-enable-linear-qkv hybrid-.* lora-r input-embeds-norm""")
PLAIN_SPECS = re.compile(r"\S*(qwen3|qwen2_moe|deepseek|bailing)_spec layer_spec")
MINDSPEED = _any_of("use-fused-.* tokenizer-name-or-path num-layer-list")
