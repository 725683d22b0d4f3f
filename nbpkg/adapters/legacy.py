"""The blocks of Megatron-LM's legacy GPTModel, with or without MindSpeed-LLM."""

from nbpkg.adapters.records import BlockAdapter, MethodLocation, ParamSource

_MEGATRON = ["megatron.legacy.model", "megatron.model"]  # the second is its name before 0.6
_MINDSPEED = ["mindspeed_llm.legacy.model", "modellink.model"]  # these have a GPTModel of their own
_LANGUAGE_MODEL = [f"{package}.language_model.TransformerLanguageModel" for package in _MEGATRON]
_ENCODER = [f"{package}.transformer.ParallelTransformer" for package in _MEGATRON]
_GPT = [f"{package}.gpt_model.GPTModel" for package in _MINDSPEED + _MEGATRON]

legacy_block_adapters = [
    BlockAdapter(
        "embedding",
        MethodLocation(_LANGUAGE_MODEL, None, "rotary_pos_emb ="),
        return_values=["encoder_input", "rotary_pos_emb"],
        append_method_signatures=None,
        module_path="language_model",
        weight_param_module=["embedding"],
        input_source=[
            ParamSource(f"enc_{name}", name, from_forward=False) for name in ("input_ids", "position_ids")
        ],
    ),
    BlockAdapter(
        "transformer_block",
        MethodLocation(_ENCODER, "self.final_norm", None, cut_mode=True),
        return_values=["hidden_states"],
        append_method_signatures=None,
        module_path="language_model.encoder",
        weight_param_module=["layers"],
        input_source=[
            ParamSource("hidden_states", "encoder_input"),
            ParamSource("attention_mask", from_forward=False),
            ParamSource("rotary_pos_emb"),
        ],
    ),
    BlockAdapter(
        "final_norm",
        MethodLocation(_ENCODER, "self.final_norm", None),
        return_values=["hidden_states"],
        append_method_signatures=None,
        module_path="language_model.encoder",
        weight_param_module=["final_norm"],
        input_source=[ParamSource("hidden_states")],
    ),
    BlockAdapter(
        "post_process",
        MethodLocation(_GPT, None, "self.language_model(", cut_mode=True),
        return_values=["output"],
        append_method_signatures=["lm_output"],
        module_path="",
        weight_param_module=["language_model.output_layer"],
        input_source=[ParamSource("lm_output", "hidden_states"), ParamSource("labels", from_forward=False)],
    ),
]
