"""DeepSeek-V3's multi-token prediction module, which is stored as one layer past the last."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from megatron_lite.checkpoint.hf.export import export_huggingface
from tests.checkpoint.hf.exports import one_document
from tests.checkpoint.models import NULL, PLAN, TOKENS, randomized, their_logits, their_model
from tests.checkpoint.support import assert_same_logits, copied, hf_config_of, iteration
from tests.support import launch

WEIGHTS, LENGTH = "model.safetensors", 16


@pytest.fixture(scope="module")
def source(models, tmp_path_factory):
    """A folder as published, and the loss that transformers' MTP layer has with its weights."""
    from transformers.modeling_layers import MtpLayer

    folder = copied(models / "deepseek_v3", tmp_path_factory.mktemp("mtp"))
    main = their_model(folder)
    last, tensors = main.model.layers[-1], load_file(folder / WEIGHTS)
    module = randomized(MtpLayer(main.config, type(last), type(main.model.norm), 1)).eval()
    module.mtp_block = last
    added = {k.removeprefix("model.layers.1."): v for k, v in tensors.items() if "layers.1." in k}
    added |= {f"{n}.weight": getattr(module, n).weight for n in ("enorm", "hnorm", "eh_proj")}
    added |= {"shared_head.norm.weight": module.post_norm.weight}
    added |= {"shared_head.head.weight": main.lm_head.weight}
    added |= {"embed_tokens.weight": main.model.embed_tokens.weight}
    tensors |= {f"model.layers.2.{key}": values for key, values in added.items()}
    save_file({key: values.detach().clone() for key, values in tensors.items()}, folder / WEIGHTS)

    tokens, positions = TOKENS[:1, : LENGTH + 1], torch.arange(LENGTH - 1)[None]
    with torch.no_grad():
        hidden = main.model(tokens[:, :-2]).last_hidden_state
        hidden = module(
            main.model.embed_tokens(tokens[:, 1:-1]),
            hidden,
            position_embeddings=main.model.rotary_emb(hidden, positions),
            attention_mask=torch.full((1, 1, LENGTH - 1, LENGTH - 1), -torch.inf).triu(1),
            position_ids=positions,
            cache=None,
        )
        return folder, F.cross_entropy(main.lm_head(hidden)[0], tokens[0, 2:]).item()


def train_and_export(folder, tmp_path, flags=""):
    data = one_document(tmp_path / "document", TOKENS[0, : LENGTH + 1])
    job = launch(
        *(PLAN.replace("--mock-data", "--split 1,0,0"), NULL, "--data-path", data, flags),
        *(f"--seq-length {LENGTH} --pretrained-checkpoint", folder),
        *("--save-interval 1 --save", tmp_path / "run"),
    )
    export_huggingface(iteration(tmp_path / "run", 1), tmp_path / "out", print, "float32")
    return job, tmp_path / "out"


def test_it_is_left_out_with_a_notice(models, source, tmp_path):
    job, out = train_and_export(source[0], tmp_path)
    assert "modules are left out, of an export too; --mtp-num-layers 1" in job.output
    assert hf_config_of(out)["num_nextn_predict_layers"] == 0
    assert_same_logits(their_logits(out), their_logits(models / "deepseek_v3"))


def test_it_is_loaded_on_request_and_exported_as_it_came(source, tmp_path):
    job, out = train_and_export(source[0], tmp_path, "--mtp-num-layers 1")
    (record,) = (record for record in job.records if "mtp_1_loss" in record)
    assert record["mtp_1_loss"] == pytest.approx(source[1], rel=1e-6)
    assert "multi-token prediction" not in job.output
    assert hf_config_of(out)["num_nextn_predict_layers"] == 1
    torch.testing.assert_close(*(load_file(f / WEIGHTS) for f in (out, source[0])), rtol=0, atol=0)


@pytest.mark.slow
def test_a_depth_that_the_folder_lacks_starts_new(source, tmp_path):
    job, out = train_and_export(source[0], tmp_path, "--mtp-num-layers 2")
    assert "no multi-token prediction layers mtp.1; they start from new weights" in job.output
    assert "model.layers.3.eh_proj.weight" in load_file(out / WEIGHTS)


def test_the_expert_bias_is_exported_in_fp32_whatever_the_type(source, tmp_path):
    train_and_export(source[0], tmp_path)
    export_huggingface(iteration(tmp_path / "run", 1), tmp_path / "half", print, "bfloat16")
    key = "model.layers.1.mlp.gate.e_score_correction_bias"
    half, original = (load_file(folder / WEIGHTS) for folder in (tmp_path / "half", source[0]))
    assert torch.equal(half.pop(key), original[key])
    assert {values.dtype for values in half.values()} == {torch.bfloat16}
