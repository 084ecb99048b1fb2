"""The flags of multi-latent attention and of rotary positions."""

from dataclasses import replace

import pytest

from megatron_lite.arguments.command_line import read_flags
from megatron_lite.arguments.model import model_from_pretrained
from megatron_lite.config import PretrainConfig, YarnScaling
from megatron_lite.errors import ConfigError
from megatron_lite.spec.model import count_active_parameters, count_parameters, model_spec
from tests.arguments.support import PRETRAIN, parsed, refusal
from tests.support import golden, words

ROPE, YARN = "--position-embedding-type rope", "--position-embedding-type yarn"
MLA, STRETCH = f"--multi-latent-attention {ROPE}", "--rotary-scaling-factor 4"
FP8 = f"{MLA} --fp8-format hybrid --seq-length 32 --max-position-embeddings 32"
SCRIPTS = {case["name"]: case["flags"] for case in golden("flagsets_moe")["flagsets"]}
DEEPSEEK_V3 = "deepseekv3_proxy_flex_tp1pp4emp16etp1cp1_release"


def model_of(*flags):
    return parsed(PRETRAIN, *flags).config.model


def inherited(model, *flags):
    return model_from_pretrained(read_flags(words(*flags), PretrainConfig), model, "the source")


def attention_flags(script):
    """Those of one of Megatron's scripts that concern attention and positions."""
    parts = ("latent", "lora", "head", "rope", "rotary", "mscale", "position", "qk", "kv-")
    flags = " ".join(SCRIPTS[script]).split(" --")
    return " ".join(f"--{flag}" for flag in flags if any(p in flag.split()[0] for p in parts))


def test_the_defaults_are_megatrons():
    model = model_of("--multi-latent-attention --num-attention-heads 7")
    sizes = (model.kv_lora_rank, model.qk_head_dim, model.qk_pos_emb_head_dim, model.v_head_dim)
    assert (model.q_lora_rank, sizes, model.kv_channels) == (None, (32, 128, 64, 128), 192)
    names = [name for name in model_spec(model).parameters if "layers.0.attention." in name]
    tensors = ["q.weight", "kv_down.weight", "kv_up.weight", "proj.weight", "proj.bias"]
    assert names == [f"layers.0.attention.{tensor}" for tensor in tensors]
    assert model.rotary_interleaved and model_spec(model).layers[0].attention.rotary.channels == 64


@pytest.mark.parametrize(
    ("script", "yarn", "scale"),
    [
        (DEEPSEEK_V3, YarnScaling(40, mscale_all_dim=1), 0.1352337788608801),
        ("deepseek_proxy_fsdp_ep2_fsdp2", None, 192**-0.5),
    ],
)
def test_the_deepseek_scripts_parse_and_agree_with_their_own_checkpoints(script, yarn, scale):
    model = model_of(attention_flags(script))
    assert model.multi_latent_attention and model.qk_layernorm and model.yarn == yarn
    assert model_spec(model).layers[0].attention.core.softmax_scale == pytest.approx(scale)
    assert inherited(model, attention_flags(script)) == model


def test_deepseek_v3_has_its_published_size():
    flags = next(c["flags"] for c in golden("golden_moe")["flops"] if c["name"] == "deepseek_v3")
    rest = """--normalization RMSNorm --disable-bias-linear --untie-embeddings-and-output-weights
        --moe-router-score-function sigmoid --moe-router-enable-expert-bias"""
    config = parsed(PRETRAIN, *flags, attention_flags(DEEPSEEK_V3), rest).config
    model = config.with_vocabulary(129280).model
    # The first is transformers' count. The report gives 671B, of which 37B are active.
    assert count_parameters(model) == 671_026_404_352
    assert count_active_parameters(model) == 37_552_282_624


def test_the_list_of_arguments_shows_yarn():
    listed = parsed(PRETRAIN, YARN, STRETCH).settings
    assert (listed["position_embedding_type"], listed["rotary_scaling_factor"]) == ("yarn", 4.0)


def test_as_in_megatron_plain_rope_keeps_yarns_gain_on_the_scores():
    flags = f"{MLA} --rope-type rope --rotary-scaling-factor 40 --mscale-all-dim 1"
    model = model_of(flags)
    assert (model.yarn, model.softmax_scale) == (None, pytest.approx(0.1352337788608801))
    assert inherited(model, flags) == model


@pytest.mark.parametrize(
    ("flags", "idle"),
    [
        ("", "--kv-lora-rank 8"),
        ("", "--no-rope-freq 2"),
        (ROPE, "--attention-latent-norm-epsilon 0.1"),
        (ROPE, STRETCH),
        (ROPE, "--rope-type rope"),
        (ROPE, "--no-rope-freq 5"),
        (ROPE, "--window-rotary-base 10"),
        (YARN, "--yarn-beta-fast 8"),
        (f"{YARN} {STRETCH}", "--use-rope-scaling"),
        (f"{YARN} {STRETCH}", "--rotary-percent 0.5"),
        (f"{YARN} {STRETCH}", "--original-max-position-embeddings 8"),
        (f"{YARN} {STRETCH} --yarn-attention-factor 2", "--mscale 3"),
        (MLA, "--kv-channels 16"),
        (MLA, "--no-rope-freq 2"),
        (MLA, "--position-embedding-type none"),
        (MLA, "--attention-latent-norm-epsilon 0.1"),
        (f"{MLA} --qk-layernorm", "--qk-layernorm-across-heads"),
        (f"{MLA} --disable-bias-linear", "--add-qkv-bias"),
        (f"{MLA} {STRETCH}", "--yarn-original-max-position-embeddings 8"),
        (f"{MLA} --rope-type rope", STRETCH),
        (f"{MLA} --rope-type rope", "--rotary-seq-len-interpolation-factor 2"),
    ],
)
def test_a_flag_with_no_effect_leaves_the_model_alone_and_draws_one_note(flags, idle):
    plain, other = parsed(PRETRAIN, flags), parsed(PRETRAIN, flags, idle)
    assert other.config.model == plain.config.model
    (note,) = (note for note in other.notes if note not in plain.notes)
    assert note.startswith(idle.split()[0]) and "no effect" in note


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{MLA} --group-query-attention", "--group-query-attention cannot go with"),
        (f"{MLA} --rotary-interleaved", "rotates neighbouring channels anyway"),
        (f"{MLA} --attention-output-gate", "--attention-output-gate cannot go with"),
        (f"{MLA} --qk-pos-emb-head-dim 7", "7 (--qk-pos-emb-head-dim) is 7; change either"),
        (f"{ROPE} --no-rope-freq [0,1]", "lists 2 layers; give a 0 or 1 for each of the model's 4"),
        (f"{YARN} {STRETCH} --yarn-beta-slow 40", "is below --yarn-beta-slow 40"),
        (f"{YARN} {STRETCH} --rotary-base 1", "a --rotary-base above 1"),
        (f"{FP8} --q-lora-rank 24", "--q-lora-rank to be a multiple of 16"),
        (f"{FP8} --kv-lora-rank 24", "--kv-lora-rank to be a multiple of 16"),
        (f"{FP8} --qk-pos-emb-head-dim 8", "--qk-pos-emb-head-dim to be a multiple of 16"),
        (f"{FP8} --qk-head-dim 6", "--qk-head-dim to be a multiple of 4 in this layout"),
        (f"{FP8} --v-head-dim 6", "and it is 6; use 4 or 8"),
    ],
)
def test_what_cannot_work_is_refused(flags, message):
    assert message in refusal(PRETRAIN, flags)


@pytest.mark.parametrize(
    ("flags", "other"),
    [
        (ROPE, "--multi-latent-attention"),
        (ROPE, f"{YARN} {STRETCH}"),
        (ROPE, "--no-rope-freq 2"),
        (f"{ROPE} --no-rope-freq 2", "--no-rope-freq [1,0,1,0]"),
        (f"{ROPE} --window-size 3,0 --window-rotary-base 10", "--window-rotary-base 20"),
        (f"{YARN} {STRETCH}", ROPE),
        (f"{YARN} {STRETCH}", "--no-yarn-correction-range-round-to-int"),
        (f"{YARN} {STRETCH} --yarn-attention-factor 2", "--rotary-scaling-factor 1"),
        (f"{MLA} {STRETCH}", "--rope-type rope"),
        (f"{MLA} {STRETCH} --original-max-position-embeddings 8", "--mscale-all-dim 1"),
        (f"{MLA} --q-lora-rank 8", "--q-lora-rank 16"),
        (f"{MLA} --qk-layernorm", "--attention-latent-norm-epsilon 0.1"),
        (f"{MLA} --qk-layernorm --attention-latent-norm-epsilon 0.1", "--v-head-dim 8"),
    ],
)
def test_a_pretrained_model_takes_its_own_flags_and_refuses_others(flags, other):
    model = model_of(flags)
    assert inherited(model, flags) == model
    with pytest.raises(ConfigError, match="conflicts with the source"):
        inherited(model, other)


def test_a_pretrained_model_may_rotate_halves_or_part_of_a_head_under_yarn():
    model = replace(model_of(MLA, STRETCH), rotary_interleaved=False, rotary_percent=0.5)
    assert inherited(model, MLA, STRETCH, "--rotary-percent 0.5") == model
