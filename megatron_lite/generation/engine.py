"""The decoding loop, on the model that trains and in its layout.

Each token is one forward-only run of the pipeline schedule, and then one all-reduce that tells
every rank the tokens of the whole batch. So all ranks agree on which rows go on, and run the same
number of passes, as experts and ZeRO-3 need. Data-parallel replicas share out the rows.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from megatron_lite.config import GenerationConfig
from megatron_lite.data.tokenizers import Tokenizer
from megatron_lite.generation.detokenizer import Detokenizer
from megatron_lite.generation.prompts import Prompt
from megatron_lite.generation.sampling import NO_TOKEN, choose_tokens, sampling_keys
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.kv_cache import KVCache
from megatron_lite.parallel.mappings import gather_from_group
from megatron_lite.parallel.transfers import to_device
from megatron_lite.pipeline.executor import run_pipeline

FinishReason = Literal["stop", "max_new_tokens", "max_positions", "not_finite", "interrupted"]


@dataclass(frozen=True)
class Generation:
    prompt: str  # as the model read it, after any chat template
    text: str  # without the stop token
    tokens: tuple[int, ...]  # the new ids, with the stop token
    finish_reason: FinishReason

    def record(self, iteration: int) -> dict[str, Any]:
        """The `generation` record of the metrics file."""
        texts = {"prompt": self.prompt, "text": self.text, "tokens": list(self.tokens)}
        return {"event": "generation", "iteration": iteration, **texts}


Streamer = Callable[[int, str, Generation | None], None]
"""Gets a prompt's index and its next piece of text, and with the last piece the whole result."""


def generate(
    model: GPTModel,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    stop_ids: Collection[int],
    settings: GenerationConfig,
    *,
    streamer: Streamer = lambda index, piece, result: None,
    should_stop: Callable[[], bool] = lambda: False,
) -> list[Generation]:
    """Continue each prompt. All ranks make the same call, and all get every result.

    `should_stop` is asked once for each token. If it is true on any rank, the batch under way ends
    as `interrupted`, and later prompts get no result. Nothing that training uses is changed.
    """
    limit, replicas = model.config.model.max_position_embeddings, model.parallel.dp.size
    keys, size = sampling_keys(p.ids for p in prompts), settings.micro_batch_size * replicas
    results: dict[int, Generation] = {}
    was_training, interrupted = model.training, False
    model.eval()
    try:
        for first in range(0, len(prompts), size):
            rows = [
                _Row(index, prompt, keys[index], tokenizer)
                for index, prompt in enumerate(prompts[first : first + size], first)
            ]
            batch = _Batch(model, rows, settings, tokenizer.vocab_size)
            while batch.rows and not interrupted:
                tokens, interrupted = batch.next_tokens(should_stop())
                for row, token in zip(batch.rows, tokens, strict=True):
                    piece = row.add(token, stop_ids, settings.max_new_tokens, limit, interrupted)
                    if row.result:
                        results[row.index] = row.result
                    streamer(row.index, piece, row.result)
                batch.drop_finished()
            if interrupted:
                break
    finally:
        model.train(was_training)
    return [results[index] for index in sorted(results)]


class _Row:
    """One prompt, and what has been generated for it so far."""

    def __init__(self, index: int, prompt: Prompt, key: int, tokenizer: Tokenizer) -> None:
        self.index, self.prompt, self.key = index, prompt, key
        self.ids = list(prompt.ids)
        self.result: Generation | None = None
        # A reply is a text of its own, and the template puts back any space before it.
        self._detokenizer = Detokenizer(tokenizer.decode, () if prompt.is_chat else prompt.ids)
        self._pieces: list[str] = []

    def add(
        self, token: int, stop_ids: Collection[int], most: int, limit: int, interrupted: bool
    ) -> str:
        """Take the next token, and set `result` if it is the last. Returns the new text."""
        self.ids += [] if token == NO_TOKEN else [token]
        endings: dict[FinishReason, bool] = {
            "not_finite": token == NO_TOKEN,
            "stop": token in stop_ids,
            "max_new_tokens": len(self.ids) - len(self.prompt.ids) >= most,
            "max_positions": len(self.ids) >= limit,
            "interrupted": interrupted,
        }
        reason = next((reason for reason, applies in endings.items() if applies), None)
        piece = "" if reason in ("not_finite", "stop") else self._detokenizer.add(token)
        self._pieces.append(piece + self._detokenizer.rest() if reason else piece)
        if reason:
            new = tuple(self.ids[len(self.prompt.ids) :])
            self.result = Generation(self.prompt.text, "".join(self._pieces), new, reason)
        return self._pieces[-1]


class _Batch:
    """The unfinished rows of all replicas. As a `StageRunner`, it runs this replica's own."""

    forward_only = True

    def __init__(
        self, model: GPTModel, rows: list[_Row], settings: GenerationConfig, vocab_size: int
    ) -> None:
        self.rows, self._model, self._settings = rows, model, settings
        self._vocab_size = vocab_size  # the model may have rows that no token has
        self._own = rows[model.parallel.dp.rank :: model.parallel.dp.size]
        self._cache = KVCache([len(row.ids) for row in self._own], model.parallel.device)
        self._chosen_B: Tensor | None = None
        self._pack()

    def next_tokens(self, wants_to_stop: bool) -> tuple[list[int], bool]:
        """The next token of each row, and whether any rank wants to stop: one device read."""
        config, parallel = self._model.config, self._model.parallel
        self._chosen_B = None
        # Inference mode is faster, but training could not use a tensor that a kernel kept from it.
        with torch.inference_mode() if config.training.skip_train else torch.no_grad():
            run_pipeline(self, parallel.pp, config.layout)
        shared = self._to_device([*[0] * len(self.rows), wants_to_stop])
        if self._chosen_B is not None:
            shared[self._to_device([self.rows.index(row) for row in self._own])] = self._chosen_B
        *tokens, votes = parallel.world.all_reduce_(shared).tolist()
        return tokens, votes > 0

    def drop_finished(self) -> None:
        self._cache.advance([place for place, row in enumerate(self._own) if not row.result])
        self.rows = [row for row in self.rows if not row.result]
        self._own = [row for row in self._own if not row.result]
        self._pack()

    def __len__(self) -> int:
        return 1

    def recv_buffer(self, chunk: int, microbatch: int, backward: bool) -> Tensor:
        model, own = self._model, self._model.own_tokens(len(self._ids_T))
        return self._ids_T.new_empty(
            (own.stop - own.start, model.config.model.hidden_size), dtype=model.dtype
        )

    def forward(self, chunk: int, microbatch: int, x: Tensor | None) -> tuple[Tensor, None]:
        model, parallel = self._model, self._model.parallel
        out: Tensor = model(
            self._ids_T,
            self._positions_T,
            [*self._lengths, self._padding] if self._padding else self._lengths,
            padding=self._padding,
            hidden_states=x,
            chunk=chunk,
            kv_cache=self._cache,
            return_logits=False,
        )
        if model.is_last_stage(chunk):
            last_B = self._to_device(np.cumsum(self._lengths or [1]) - 1)
            logits_BV = model.logits(gather_from_group(out, parallel.cp)[last_B])
            if self._own and parallel.tp.rank == parallel.cp.rank == 0:
                self._chosen_B = choose_tokens(
                    logits_BV[:, : self._vocab_size],
                    self._settings,
                    self._to_device([row.key for row in self._own]),
                    self._to_device([len(row.ids) for row in self._own]),
                )
        return out, None

    def wgrad_queue(self, chunk: int) -> None:
        return None

    def _pack(self) -> None:
        """Pack the tokens that are not yet cached into one input. With no rows, it is padding."""
        spans = [
            range(0 if self._cache.is_prefill else len(r.ids) - 1, len(r.ids)) for r in self._own
        ]
        ids = [row.ids[at] for row, span in zip(self._own, spans, strict=True) for at in span]
        multiple = self._model.config.token_multiple
        self._lengths = [len(span) for span in spans]
        self._padding = -len(ids) % multiple if ids else multiple
        zeros = [0] * self._padding
        self._ids_T = self._to_device(ids + zeros)
        self._positions_T = self._to_device([at for span in spans for at in span] + zeros)

    def _to_device(self, numbers: Any) -> Tensor:
        return to_device(np.array(numbers, dtype=np.int64), self._model.parallel.device)
