"""What most tests share: Megatron's golden outputs, tiny configs, and jobs on real ranks."""

import json
import os
import shlex
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass, replace
from pathlib import Path

from megatron_lite.commands.local_ranks import fork_server, join_local_job
from megatron_lite.config import (
    Config,
    LoraConfig,
    LoraTarget,
    ModelConfig,
    ParallelConfig,
    TokenizerConfig,
    TrainingConfig,
    YarnScaling,
)
from megatron_lite.spec.lora import linear_modules

ROOT = Path(__file__).parent.parent
GOLDEN = ROOT / "tests" / "golden"

GPT = ModelConfig(
    num_layers=2,
    hidden_size=32,
    num_attention_heads=4,
    num_query_groups=4,
    kv_channels=8,
    ffn_hidden_size=64,
    max_position_embeddings=32,
    hidden_dropout=0.0,
    attention_dropout=0.0,
)
LLAMA = replace(
    GPT,
    num_query_groups=2,
    position_embedding_type="rope",
    normalization="RMSNorm",
    activation="swiglu",
    qkv_bias=False,
    projection_bias=False,
    mlp_bias=False,
    tied_embeddings=False,
)
MLA = {
    "multi_latent_attention": True,
    "num_query_groups": 4,
    "q_lora_rank": 12,
    "kv_lora_rank": 10,
    "qk_head_dim": 6,
    "qk_pos_emb_head_dim": 8,
    "kv_channels": 14,
    "v_head_dim": 5,
    "qk_layernorm": True,
    "rotary_interleaved": True,
    "yarn": YarnScaling(40.0, 64, mscale=0.5, mscale_all_dim=1.0),
}
LATENT = replace(LLAMA, **MLA)
SPARSE = replace(LLAMA, num_experts=4, moe_ffn_hidden_size=24)
SPARSE_GPT = replace(
    GPT,
    num_experts=4,
    moe_ffn_hidden_size=24,
    moe_router_topk=1,
    moe_router_pre_softmax=True,
    moe_shared_expert_intermediate_size=16,
    moe_shared_expert_gate=True,
)
DEEPSEEK = replace(
    SPARSE,
    num_experts=8,
    moe_layer_freq=(0, 1),
    moe_router_topk=3,
    moe_router_score_function="sigmoid",
    moe_router_topk_scaling_factor=2.5,
    moe_router_num_groups=4,
    moe_router_group_topk=2,
    moe_router_enable_expert_bias=True,
    moe_shared_expert_intermediate_size=16,
)

# Forms of a layer, to apply to a model. Caps and clamps bite where the weights' deviation is 0.1.
SANDWICH = {
    "norm_placement": "sandwich",
    "activation": "geglu_tanh",
    "embedding_multiplier": 5.5,
    "logits_divisor": 0.7,
    "final_logit_softcapping": 0.8,
}
POST_NORM = {"norm_placement": "post", "qk_layernorm": True, "qk_layernorm_across_heads": True}
PARALLEL = {"parallel_residual": True, "residual_multiplier": 0.6}
CLAMPED = {
    "activation": "quick_geglu",
    "glu_linear_offset": 1.0,
    "activation_func_clamp_value": 0.5,
}

# A whole pretraining job that takes milliseconds a step. Later flags override these.
TINY_JOB = f"""
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16
    --max-position-embeddings 16 --hidden-dropout 0 --attention-dropout 0
    --micro-batch-size 2 --global-batch-size 8 --train-iters 6 --lr 1e-3
    --tokenizer-type NullTokenizer --vocab-size 1000 --split 70,25,5
    --data-path {shlex.quote(str(GOLDEN / "data" / "a_u16"))} --log-interval 1 --eval-iters 0
"""


def golden(name):
    return json.loads((GOLDEN / f"{name}.json").read_text())


def tiny_config(model=GPT, vocabulary=257, **layout):
    return Config(
        model,
        TrainingConfig(seq_length=16, micro_batch_size=2, global_batch_size=8, train_iters=6),
        ParallelConfig(**layout),
        tokenizer=TokenizerConfig("NullTokenizer", vocab_size=vocabulary),
    ).with_vocabulary(vocabulary)


def with_lora(config, *modules, rank=3, **settings):
    """Adapters on the named modules, or on all, routers and experts included."""
    targets = (LoraTarget(module, rank, 5.0) for module in modules or linear_modules(config.model))
    return replace(config, lora=LoraConfig(rank, 5.0, tuple(targets), **settings))


def words(*flags):
    """Strings are split as a shell would; anything else, such as a path, is one word."""
    return [w for f in flags for w in (shlex.split(f) if isinstance(f, str) else [str(f)])]


@dataclass(frozen=True)
class Job:
    exit_codes: list  # one for each rank; negative where a signal ended it
    output: str  # stdout and stderr of all ranks
    records: list  # the metrics file

    def events(self, kind):
        return [record for record in self.records if record["event"] == kind]

    @property
    def losses(self):
        return [record["loss"] for record in self.events("train")]


def launch(*flags, ranks=1, command="pretrain", main=None, check=True, timeout=180):
    """Run `megatron-lite COMMAND FLAGS` on real ranks, and wait until every one has exited.

    `main(argv)`, a picklable function, runs in place of the command line's own: the way to inject
    a clock, a hook or a fault.
    """
    with tempfile.TemporaryDirectory() as name:
        folder, argv = Path(name), words(*flags)
        for flag, default in (("--metrics-file", "metrics.jsonl"), ("--data-cache-path", "cache")):
            if flag not in argv:
                argv += [flag, str(folder / default)]
        processes = [
            fork_server().Process(
                target=_rank_main, args=(r, ranks, folder, dict(os.environ), main, [command, *argv])
            )
            for r in range(ranks)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + timeout
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
            process.join()
        output = (folder / "output").read_text()
        assert None not in codes, f"ranks were left waiting: {codes}\n{output}"
        assert not check or codes == [0] * ranks, f"exit codes {codes}\n{output}"
        metrics = Path(argv[argv.index("--metrics-file") + 1])
        lines = metrics.read_text().splitlines() if metrics.is_file() else []
        return Job(codes, output, [json.loads(line) for line in lines])


def _rank_main(rank, ranks, folder, environ, main, argv):
    output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    try:
        from megatron_lite import cli

        join_local_job(rank, ranks, folder, environ)
        code = (main or cli.main)(argv) or 0
    except SystemExit as stop:
        code = stop.code
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
