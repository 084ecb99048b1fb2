"""The language model of a multimodal Gemma 3 loads, and exports as a `gemma3_text`."""

import pytest
import torch
from safetensors.torch import load_file

from megatron_lite.checkpoint.hf.export import export_huggingface
from megatron_lite.errors import ConfigError
from megatron_lite.formats.huggingface import describe
from tests.checkpoint.models import (
    NULL,
    PLAN,
    TOKENS,
    our_logits,
    randomized,
    their_config,
    their_logits,
)
from tests.checkpoint.support import assert_same_logits, edited, hf_config_of, iteration
from tests.support import launch

VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}


def save_multimodal(folder, is_tied=True, as_published=True):
    """Returns its logits for text."""
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    config = Gemma3Config(
        text_config=their_config("gemma3", tie_word_embeddings=is_tied),
        vision_config=VISION,
        mm_tokens_per_image=4,
        tie_word_embeddings=is_tied,
        eos_token_id=[2, 7],
    )
    model = randomized(Gemma3ForConditionalGeneration(config)).eval()
    model.save_pretrained(folder, save_original_format=as_published)
    with torch.no_grad():
        return model(TOKENS).logits


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_both_spellings_of_its_tensors_load(tmp_path, is_tied, prefix):
    expected = save_multimodal(tmp_path, is_tied, as_published=prefix.startswith("language"))
    assert f"{prefix}norm.weight" in load_file(tmp_path / "model.safetensors")
    assert_same_logits(our_logits([["--pretrained-checkpoint", tmp_path, NULL]])[0], expected)


def test_a_run_says_what_it_leaves_out_and_exports_the_rest(tmp_path):
    expected, run, out = save_multimodal(tmp_path / "both"), tmp_path / "run", tmp_path / "out"
    saving = ("--seq-length 8 --save-interval 1 --save", run)
    job = launch(PLAN, NULL, "--pretrained-checkpoint", tmp_path / "both", *saving)
    assert "is multimodal; its language model is taken" in job.output
    assert "not followed" not in job.output
    export_huggingface(iteration(run, 1), out, print)
    assert hf_config_of(out)["architectures"] == ["Gemma3ForCausalLM"]
    assert_same_logits(their_logits(out), expected)


@pytest.mark.parametrize("text", [None, [1], {"model_type": "llama"}])
def test_another_text_config_is_refused(models, tmp_path, text):
    folder = edited(models / "gemma3", tmp_path, model_type="gemma3", text_config=text)
    with pytest.raises(ConfigError, match="text_config"):
        our_logits([["--pretrained-checkpoint", folder, NULL]])


def test_keys_beside_the_text_config_are_not_dropped_in_silence():
    text = their_config("gemma3").to_dict()
    both = {"model_type": "gemma3", "text_config": text, "vision_config": VISION}
    both |= {"mm_tokens_per_image": 4, "boi_token_index": 9, "hidden_size": text["hidden_size"]}
    assert describe(both, "both").unknown_keys == {}
    assert describe(both | {"sliding_window": 2}, "both").unknown_keys == {"sliding_window": 2}
    with pytest.raises(ConfigError, match="is_causal = False"):
        describe(both | {"is_causal": False}, "both")
    both["auto_map"] = {"AutoModel": "modeling.Model"}
    for novel in ({"pooling": "mean"}, {"text_config": text | {"pooling": "mean"}}):
        with pytest.raises(ConfigError, match=r"pooling = 'mean' .* auto_map"):
            describe(both | novel, "both")
