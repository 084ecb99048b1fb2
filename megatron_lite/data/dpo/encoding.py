"""Encodes a preference row as one sample of two segments: the chosen side, then the rejected."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from megatron_lite.data.dpo.rows import TextPair, is_read, read_pair
from megatron_lite.data.sft.counts import RowCounts
from megatron_lite.data.sft.encoding import ConversationEncoder, EncodedRow, TokenArray, token_array
from megatron_lite.data.sft.fields import BadRow
from megatron_lite.data.sft.rows import Conversation, tool_calls

_Side = tuple[TokenArray, RowCounts]  # its tokens go up to one past the limit


class PairEncoder(ConversationEncoder):
    """Each side is cut to the limit by itself. Only what follows the prompt is a target."""

    unit = "pair"
    needs = "two replies that differ within --seq-length"
    is_read = staticmethod(is_read)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"the kind of row": self.unit}

    def encode_fields(self, row: Mapping[str, Any]) -> EncodedRow:
        pair = read_pair(row, self._is_rendered)
        read = RowCounts(rows=1, unread=pair.unread, converted=int(pair.converted))
        if pair.is_equal:
            return EncodedRow(None, replace(read, equal=1))
        if isinstance(pair.sides, TextPair):
            encoded = self._encode_texts(pair.sides)
        else:
            encoded = self._encode_chats(pair.sides)
        is_cut = any(len(tokens) > self.limit for tokens, _ in encoded)
        chosen, rejected = (tokens[: self.limit] for tokens, _ in encoded)
        has_targets = [bool(side["target"].any()) for side in (chosen, rejected)]
        if np.array_equal(chosen["id"], rejected["id"]) and (any(has_targets) or not is_cut):
            return EncodedRow(None, replace(read, equal=int(not is_cut), cut_equal=int(is_cut)))
        if not all(has_targets):
            return EncodedRow(None, replace(read, dropped=1))
        tokens = np.concatenate([chosen, rejected])
        counts = replace(
            sum((counts for _, counts in encoded), read).of_one_row(),
            tokens=len(tokens),
            targets=int(np.count_nonzero(tokens["target"])),
            cut=int(is_cut),
        )
        return EncodedRow(tokens, counts)

    @cached_property
    def _is_rendered(self) -> re.Pattern[str]:
        """Matches a prompt that must not go through the template."""
        if self._is_identity:
            return re.compile("")
        return re.compile(rf"\A\s*(?:{self._control_token.pattern})")

    def _encode_chats(self, sides: tuple[Conversation, Conversation]) -> list[_Side]:
        encoded = []
        for name, side in zip(("chosen", "rejected"), sides, strict=True):
            if self.tool_fault and any(map(tool_calls, side.messages)):
                raise BadRow(self.tool_fault)
            try:
                encoded.append(self._encode_chat(side))
            except BadRow as problem:
                raise BadRow(f'with "{name}", {problem}') from None
        return encoded

    def _encode_texts(self, pair: TextPair) -> list[_Side]:
        """As in TRL: the prompt, the reply, and an EOS unless it has one."""
        bos, sides = self._tokens.bos, []
        start = bos + (pair.prompt or "").removeprefix(bos)
        for reply in (pair.chosen, pair.rejected):
            ending = "" if self.stops.ends(reply.rstrip()) else self.stops.eos
            text = start + (reply if pair.prompt else reply.removeprefix(bos)) + ending
            sides.append(self._tokens.tokenize(text, [len(start)] if pair.prompt else []))
        if pair.prompt:
            same = sides[0].covering(len(start), len(sides[0].text))[0]
        else:
            equal = [a == b for a, b in zip(sides[0].ids, sides[1].ids, strict=False)]
            same = [*equal, False].index(False)
            if same <= bool(bos):
                raise BadRow(
                    'the row has no "prompt", and "chosen" and "rejected" do not start with the '
                    "same words; add the prompt that both answer"
                )
            if same >= self.limit:  # where the prompt ends is unknown, but the cut sides are equal
                same = self.limit - 1
        chosen, rejected = (token_array(side, np.arange(len(side.ids)) >= same) for side in sides)
        return [(chosen, RowCounts(untemplated=1)), (rejected, RowCounts())]
