"""Sorts the config.json keys that a family's table does not read into harmless and unknown."""

import fnmatch
import re
from typing import Any

from megatron_lite.formats.hf_families import ModelFamily
from megatron_lite.formats.hf_reader import ConfigReader

# Keys that transformers follows in any family, with the only value that we follow.
REQUIRED = {"is_causal": True, "is_encoder_decoder": False, "per_layer_config": None}
# Keys that say how a model was trained. A run does not adopt them: each has a flag of this name.
TRAINING_KEYS = {
    "router_aux_loss_coef": "moe_aux_loss_coeff",
    "aux_loss_alpha": "moe_aux_loss_coeff",
    "router_jitter_noise": "moe_input_jitter_eps",
    **dict.fromkeys(("resid_pdrop", "embd_pdrop", "hidden_dropout"), "hidden_dropout"),
}
# Shell patterns of keys about provenance, tokens, generation, speed, or the heads of other tasks.
_HARMLESS = """
    _* architectures auto_map custom_pipeline* is_llama_config model_name transformers* unsloth_*
    *_token_id *_token_ids *_token_index tokenizer_class prefix
    *dtype initializer_range pretraining_tp gradient_checkpointing chunk_size_feed_forward
    use_cache cache_implementation attn_implementation torchscript use_bfloat16 tf_legacy_loss
    output_* return_dict* id2label label2id num_labels problem_type finetuning_task is_decoder
    classifier_dropout summary_* task_specific_params
    max_length min_length do_sample early_stopping num_beam* num_return_sequences temperature top_k
    top_p typical_p *_penalty *no_repeat_ngram_size bad_words_ids *suppress_tokens
    remove_invalid_values max_window_layers original_max_position_embeddings
"""
# Keys of other families and frameworks, with the value at which they are switched off.
_OFF: dict[str, Any] = {"pruned_heads": {}} | dict.fromkeys(
    ("attention_bias", "mlp_bias", "lm_head_bias", "use_sliding_window", "use_mrope"), False
)
_OFF |= dict.fromkeys(("rope_interleaved", "add_cross_attention", "tie_encoder_decoder"), False)


def unknown_keys(config: ConfigReader, family: ModelFamily) -> dict[str, Any]:
    """The keys that might change the maths, although transformers' own class does not read them.

    They are refused if the folder has modelling code of its own, which may well read them.
    """
    patterns = (*_HARMLESS.split(), *TRAINING_KEYS, *family.unused, *family.mtp_keys)
    harmless = re.compile("|".join(map(fnmatch.translate, patterns)))
    unknown = {
        key: value
        for key, value in config.unread()
        if value != _OFF.get(key) and not harmless.match(key)
    }
    own_code = config.get("auto_map")
    if unknown and isinstance(own_code, dict) and any("AutoModel" in name for name in own_code):
        key = next(iter(unknown))
        raise ConfigReader(unknown, config.location, {}).refuse(
            key,
            f"{family.architecture} has no such key, but the code that auto_map names may follow "
            "it; if that is not so, delete the key from a copy of the folder",
        )
    return unknown
