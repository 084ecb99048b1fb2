"""Inputs, labels and masks of a pretraining sample, and a rank's rows of a global batch."""

from dataclasses import dataclass

import numpy as np

from megatron_lite.data.batch import NO_TARGET, Ids, Sample


@dataclass(frozen=True)
class Masking:
    """Megatron's loss mask and resets. All find EODs in the inputs; an EOD ends its document."""

    eod: int
    pad: int | None = None
    eod_mask_loss: bool = False
    reset_positions: bool = False
    reset_attention: bool = False

    def sample(self, text: Ids) -> Sample:
        """Split `seq_length` + 1 tokens into inputs and labels, and apply the masks."""
        tokens, labels = text[:-1], text[1:].copy()
        ends_document = tokens == self.eod
        if self.eod_mask_loss:
            labels[ends_document] = NO_TARGET
        if self.pad is not None:
            labels[labels == self.pad] = NO_TARGET
            tokens = np.where(tokens == self.pad, 0, tokens)
        positions, segments = np.arange(len(tokens), dtype=np.int64), [len(tokens)]
        if self.reset_positions or self.reset_attention:
            starts = np.flatnonzero(np.concatenate([[True], ends_document[:-1]]))
            lengths = np.diff(starts, append=len(tokens))
            if self.reset_positions:
                positions -= np.repeat(starts, lengths)
            if self.reset_attention:
                segments = lengths.tolist()
        return Sample(tokens, labels, positions, tuple(segments))


def rows_for_rank(rows: range, micro_batch_size: int, dp_rank: int, dp_size: int) -> list[range]:
    """One DP rank's microbatches, assigned round-robin. The last one may be short."""
    starts = range(dp_rank * micro_batch_size, len(rows), dp_size * micro_batch_size)
    return [rows[start : start + micro_batch_size] for start in starts]
