"""Random PEFT adapters of random models, and PEFT as the oracle for ours."""

import warnings

import torch
from torch.overrides import TorchFunctionMode

from tests.checkpoint.models import TOKENS, their_model

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def save_adapter(base, folder, resize=None, **options):
    """With random values in B too, where zeros would hide everything."""
    import peft

    torch.manual_seed(0)
    model = their_model(base)
    if resize:
        model.resize_token_embeddings(resize, mean_resizing=False)
    settings = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | options
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
        for weight in model.parameters():
            if weight.requires_grad:
                weight.detach().normal_(0, 0.1)
        model.save_pretrained(folder)
    return folder


def peft_model(folder, resize=None):
    """The adapter on the base that it names. Every stored tensor must find its place."""
    import peft
    from safetensors.torch import load_file

    base = their_model(peft.PeftConfig.from_pretrained(folder).base_model_name_or_path)
    if resize:
        base.resize_token_embeddings(resize, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        model = peft.PeftModel.from_pretrained(base, folder, is_trainable=True)
        stored = load_file(folder / "adapter_model.safetensors")
        held = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    assert {key for key in stored if "lora_" in key} <= held.keys() <= stored.keys()
    return model.eval()


@torch.no_grad()
def peft_logits(folder, tokens=TOKENS, resize=None):
    return peft_model(folder, resize)(tokens).logits


class InFloat64(TorchFunctionMode):
    """transformers computes norms, RoPE and softmax in fp32, whatever the weights are."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def wide(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(wide, args), **{k: wide(v) for k, v in (kwargs or {}).items()})
