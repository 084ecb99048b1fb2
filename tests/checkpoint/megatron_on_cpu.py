"""Megatron's own parser, GPTModel, loader and writer, on one CPU. Run it as a script.

The folder that it is given holds `jobs.pt`: the tokens, and each job's flags. A job with `--save`
writes a random model, and any other loads one. Their outputs, or failures, go to `outputs.pt`.
"""

import sys
import traceback
import typing
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import torch
import typing_extensions

# Stand-ins for what a CPU and Python 3.11 lack. None of them touches a tensor's name or value.
typing.override = typing_extensions.override
torch.cuda.current_device = lambda: 0
torch.cuda.synchronize = lambda *_: None
torch.cuda.is_current_stream_capturing = lambda: False
torch.cuda.get_rng_state = torch.get_rng_state
torch.cuda.get_device_properties = lambda *_: SimpleNamespace(major=9)
torch.cuda.Stream = torch.cuda.current_stream = Mock
torch.cuda.stream = lambda _: nullcontext()
torch.Tensor.cuda = lambda tensor, *_, **__: tensor

ON_CPU = """--transformer-impl local --use-cpu-initialization --disable-jit-fuser
    --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-persist-layer-norm
    --no-rope-fusion --micro-batch-size 1 --train-iters 1 --lr 0 --no-save-optim --no-save-rng"""


class CudaIsCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.device and args[0] in ("cuda", 0):
            args = ("cpu",)
        if function is torch.Tensor.to and args[1:] == (0,):
            args = (args[0], "cpu")
        if kwargs and kwargs.get("device") in ("cuda", 0):
            kwargs = kwargs | {"device": "cpu"}
        return function(*args, **kwargs or {})


def do_without_transformer_engine():
    """MLA and MTP test for its classes, and only its attention takes MLA's unequal head sizes."""
    from megatron.core.transformer import multi_latent_attention, multi_token_prediction
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    plain = DotProductAttention.__init__

    def init(self, *args, k_channels=None, v_channels=None, **kwargs):
        plain(self, *args, **kwargs)
        if v_channels:
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition

    DotProductAttention.__init__ = init
    multi_latent_attention.QuantizedTensor = ()
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False


def run(flags, tokens):
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.training import argument_utils, arguments, checkpointing, global_vars
    from megatron.training.models.gpt import GPTModelBuilder

    sys.argv[1:] = [*ON_CPU.split(), "--seq-length", str(tokens.shape[1]), *flags]
    global_vars.unset_global_variables()
    args = arguments.parse_and_validate_args()
    config = argument_utils.pretrain_cfg_container_from_args(args)
    global_vars.set_run_config(config)
    config.finalize()
    global_vars.initialize_runtime_services(args, training=True)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    model = GPTModelBuilder(config.model).build_model(groups).eval()
    weights = {k: t for k, t in model.state_dict().items() if isinstance(t, torch.Tensor)}
    for name, weight in weights.items():
        if args.save:
            weight.normal_(weight.ndim == 1 and "weight" in name, 0.2)
        else:
            weight.fill_(torch.nan)
    if args.save:
        checkpointing.save_checkpoint(1, [model], None, None, 0)
    else:
        checkpointing.load_checkpoint([model], None, None, restore_training_state=True)
    length = tokens.shape[1]
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    outputs = {}
    if args.mtp_num_layers:  # it returns [depths * sequence, batch, hidden], depth 0 included
        model.mtp.register_forward_hook(lambda _, __, hidden: outputs.update(mtp=hidden))
    with torch.no_grad():
        outputs["logits"] = model(tokens, torch.arange(length).expand_as(tokens), future)
    return outputs


def main(folder):
    from megatron.core import parallel_state, tensor_parallel

    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    type(tensor_parallel.get_cuda_rng_tracker()).fork = lambda *_: nullcontext()
    torch.manual_seed(0)
    do_without_transformer_engine()
    (tokens, jobs), outputs = torch.load(folder / "jobs.pt"), {}
    for name, flags in jobs.items():
        try:
            with CudaIsCpu():
                outputs[name] = run(flags, tokens)
        except (Exception, SystemExit):
            outputs[name] = traceback.format_exc()
    torch.save(outputs, folder / "outputs.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
