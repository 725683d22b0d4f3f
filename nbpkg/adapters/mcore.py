"""The blocks of megatron-core's GPTModel, with or without MindSpeed-LLM.

Every release calls `self.decoder(...)` and `self.final_layernorm`, whatever else it renames. Each method is
split at one of those, and both sides are kept, so no statement can fall between two blocks.
"""

from nbpkg.adapters.records import BlockAdapter, MethodLocation, ParamSource

# MindSpeed-LLM subclasses these two or replaces their `forward`, and whichever one runs is cut.
_GPT = ["megatron.core.models.gpt.gpt_model.GPTModel"]
_DECODER = ["megatron.core.transformer.transformer_block.TransformerBlock"]

mcore_block_adapters = [
    BlockAdapter(
        "embedding",
        MethodLocation(_GPT, "self.decoder(", None, cut_mode=True),
        return_values=["decoder_input", "rotary_pos_emb"],
        append_method_signatures=None,
        module_path="",
        weight_param_module=["embedding"],
        input_source=[ParamSource(name, from_forward=False) for name in ("input_ids", "position_ids")],
    ),
    BlockAdapter(
        "transformer_block",
        MethodLocation(_DECODER, "self.final_layernorm", None, cut_mode=True),
        return_values=["hidden_states"],
        append_method_signatures=None,
        module_path="decoder",
        weight_param_module=["layers"],
        # The mask is left to data flow: MindSpeed-LLM 2.0.0 passes a slice of the batch's.
        input_source=[ParamSource("hidden_states", "decoder_input"), ParamSource("rotary_pos_emb")],
    ),
    BlockAdapter(
        "final_norm",
        MethodLocation(_DECODER, "self.final_layernorm", None),
        return_values=["hidden_states"],
        append_method_signatures=None,
        module_path="decoder",
        weight_param_module=["final_layernorm"],
        input_source=[ParamSource("hidden_states")],
    ),
    BlockAdapter(
        "post_process",
        MethodLocation(_GPT, None, "self.decoder(", cut_mode=True),
        return_values=["loss"],
        append_method_signatures=["hidden_states"],
        module_path="",
        # With multi-token prediction, MindSpeed-LLM moves the final norm here too.
        weight_param_module=["output_layer", "mtp", "mtp_layers", "final_layernorm"],
        input_source=[ParamSource("hidden_states"), ParamSource("labels", from_forward=False)],
    ),
]
