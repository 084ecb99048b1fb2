"""Choosing the next token: greedy, or sampled with temperature, top-k and top-p.

Sampling is the Gumbel-max trick, with noise that is a hash of the seed, the prompt, the token's
position and its id. There is no random state, so a prompt's text does not depend on its batch, on
the layout or on the device, and a training run's generators are never touched.

Shapes are in the names: B rows, V the vocabulary, K candidates.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from torch import Tensor

from megatron_lite.config import GenerationConfig
from megatron_lite.kernels.functions import accumulation_dtype
from megatron_lite.model.seeds import derive_seed, hashed_uniform

NO_TOKEN = -1  # chosen where the logits are not finite


def sampling_keys(prompts: Iterable[Sequence[int]]) -> list[int]:
    """What seeds each prompt's noise: its ids, and how many copies of it have come before."""
    copies: Counter[tuple[int, ...]] = Counter()
    keys = []
    for ids in map(tuple, prompts):
        keys.append(derive_seed(ids, copies[ids]))
        copies[ids] += 1
    return keys


def choose_tokens(
    logits_BV: Tensor, settings: GenerationConfig, keys_B: Tensor, positions_B: Tensor
) -> Tensor:
    """Each row's next token, or `NO_TOKEN`."""
    best_B, tokens_B = logits_BV.max(dim=-1)
    if settings.temperature:
        scores_BV = logits_BV.to(accumulation_dtype(logits_BV.dtype)) - best_B[:, None]
        scores_BV = truncate(scores_BV / settings.temperature, settings.top_k, settings.top_p)
        seed = derive_seed(settings.seed, "sampling")
        uniform_BV = (hashed_uniform(seed, keys_B, positions_B, logits_BV.shape[1]) + 1) / 2
        tokens_B = (scores_BV - uniform_BV.log_().neg_().log_()).argmax(dim=-1)
    return tokens_B.where(best_B.isfinite(), NO_TOKEN)


def truncate(scores_BV: Tensor, top_k: int, top_p: float) -> Tensor:
    """Keep the `top_k` best, then the fewest whose probabilities reach `top_p`, as transformers.

    Tokens that tie with the last one kept are kept too, so the order of a sort does not matter.
    """
    vocabulary = scores_BV.shape[1]
    count = min(top_k or vocabulary, vocabulary)
    if count == vocabulary and top_p == 1:
        return scores_BV
    best_BK = scores_BV.topk(count, dim=-1).values
    if top_p < 1:
        probs_BK = best_BK.softmax(dim=-1)
        best_BK = best_BK.masked_fill(probs_BK.cumsum(dim=-1) - probs_BK >= top_p, math.inf)
    return scores_BV.masked_fill(scores_BV < best_BK.amin(dim=-1, keepdim=True), -math.inf)
