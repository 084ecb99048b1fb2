"""Small fp64 jobs, and the parts of their layouts."""

from dataclasses import replace

from megatron_lite.config import (
    KernelConfig,
    OptimizerConfig,
    PretrainConfig,
    RouterConfig,
    ScheduleConfig,
)
from tests.support import GPT, tiny_config

OVERLAPPED = {
    "use_distributed_optimizer": True,
    "overlap_grad_reduce": True,
    "overlap_param_gather": True,
    "ddp_bucket_size": 1,
}
ZERO_2 = {"use_distributed_optimizer": True, "shards_grads": True}
ZERO_3 = {**ZERO_2, "shards_params": True}
INSTANCES = {"use_distributed_optimizer": True, "num_distributed_optimizer_instances": 2}
ZERO_BUBBLE = {"pp": 2, "pipeline_schedule": "zero-bubble"}
RECOMPUTED_IN_PAIRS = {"recompute_granularity": "full", "recompute_num_layers": 2}

# Large enough that a wrong factor on either would stand out in the routers' gradients.
BALANCED = RouterConfig(("seq_aux_loss",), (0.5,), 0.1, 0.1, moe_router_bias_update_rate=0.05)


def job(model=GPT, layers=2, rows=2, batch=8, steps=2, freeze=(), router=BALANCED, **layout):
    pattern = (model.moe_layer_freq * layers)[:layers]
    model = replace(model, num_layers=layers, init_method_std=0.1, moe_layer_freq=pattern)
    model = replace(model, no_rope_freq=(model.no_rope_freq * layers)[:layers])
    model = replace(model, window_attn_skip_freq=(model.window_attn_skip_freq * layers)[:layers])
    recipe = layout.pop("recipe", PretrainConfig())
    config = replace(tiny_config(model, **layout), recipe=recipe)
    sizes = {"micro_batch_size": rows, "global_batch_size": batch, "train_iters": steps}
    return replace(
        config,
        training=replace(config.training, freeze=freeze, **sizes),
        kernels=KernelConfig("float64", "local"),
        schedule=ScheduleConfig(1e-2, lr_decay_style="constant"),
        optimizer=OptimizerConfig(clip_grad=0.05, adam_eps=1e-6),
        router=router,
    )
