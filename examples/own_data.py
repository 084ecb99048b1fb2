"""Your own training data: anything with a length and an index. It takes pretraining's flags.

Leave out --data-path. A Hugging Face `Dataset` with `input_ids` or `text` works in the same way.
"""

import random
import sys

import megatron_lite


class CopyTask:
    """Rows of some digits, a separator, and the digits again. Only the copy is trained on."""

    def __init__(self, size: int, seed: int) -> None:
        self.size, self.seed = size, seed

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        draw = random.Random(f"{self.seed}/{index}")  # the same row every time, for an exact resume
        digits, separator = draw.choices(range(10), k=draw.randint(2, 7)), 10
        return {
            "input_ids": [*digits, separator, *digits],
            "labels": [-100] * (len(digits) + 1) + digits,
        }


if __name__ == "__main__":
    valid_sets = {"copies": CopyTask(64, seed=1)}
    megatron_lite.pretrain(sys.argv[1:], train_data=CopyTask(10**6, seed=0), valid_sets=valid_sets)
