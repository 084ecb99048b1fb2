"""Logits with the key-value cache, against those of the whole sequence with none."""

from dataclasses import replace

import pytest
import torch

from megatron_lite.model.kv_cache import KVCache
from megatron_lite.parallel.context import ParallelContext
from tests.oracle import build
from tests.support import DEEPSEEK, GPT, LATENT, LLAMA, tiny_config

MODELS = {
    "learned positions": GPT,
    "a window in one layer": replace(LLAMA, window_size=3, window_attn_skip_freq=(1, 0)),
    "sinks and a cap": replace(
        LLAMA, window_size=4, softmax_type="learnable", attn_logit_softcapping=2.0
    ),
    "latent attention and YaRN": LATENT,
    "experts": DEEPSEEK,
}
PROMPTS, ENDS = (7, 1, 3), (12, 16, 10)  # so the row with the most columns is not the last to end


def random_model(model, dtype):
    config = tiny_config(model)
    config = replace(config, kernels=replace(config.kernels, dtype=dtype))
    model, store = build(config, ParallelContext())[:2]
    generator = torch.Generator().manual_seed(0)
    for shard in store.sharded_weights():
        shard.tensor.add_(0.2 * torch.randn(shard.tensor.shape, generator=generator))
    store.publish()
    return model.eval()


def cached_logits(model, ids):
    """Each row's logits. Rows leave the batch as they end."""
    cache, rows = KVCache(PROMPTS, ids.device), list(range(len(PROMPTS)))
    packed = torch.cat([row[:length] for row, length in zip(ids, PROMPTS, strict=True)])
    found = list(model(packed, None, PROMPTS, kv_cache=cache).split(PROMPTS))
    while kept := [place for place, row in enumerate(rows) if len(found[row]) < ENDS[row]]:
        cache.advance(kept)
        rows = [rows[place] for place in kept]
        positions = torch.tensor([len(found[row]) for row in rows])
        step = model(ids[rows, positions], positions, [1] * len(rows), kv_cache=cache)
        for row, logits in zip(rows, step, strict=True):
            found[row] = torch.cat([found[row], logits[None]])
    return found


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("dtype", "mode", "tolerance"),
    [("float64", torch.no_grad, 1e-12), ("float32", torch.inference_mode, 1e-5)],
)
def test_the_cache_changes_no_logit(monkeypatch, name, dtype, mode, tolerance):
    monkeypatch.setattr("megatron_lite.spec.kv_cache.MIN_SPARE_COLUMNS", 2)  # so it grows often
    model = random_model(MODELS[name], dtype)
    ids = torch.randint(257, (len(ENDS), max(ENDS)), generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        expected = [model(row[None, :end])[0] for row, end in zip(ids, ENDS, strict=True)]
    with mode():
        torch.testing.assert_close(
            cached_logits(model, ids), expected, rtol=tolerance, atol=tolerance
        )
