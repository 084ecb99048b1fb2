"""`pretrain_gpt.py` on a clock that only work advances, so that rates are the same everywhere.

A layer's forward pass takes a microsecond a token. Repeating work therefore slows a run, and so
would evaluation if it leaked into the training time. Any change in the count of FLOPs shows too.
"""

import sys

from torch.nn.modules.module import register_module_forward_pre_hook

import megatron_lite
from megatron_lite.model.transformer_layer import TransformerLayer

SECONDS_PER_TOKEN = 1e-6


class SteadyClock:
    tokens = 0

    def __call__(self):
        return self.tokens * SECONDS_PER_TOKEN

    def before_forward(self, module, inputs):
        if isinstance(module, TransformerLayer):
            stream, update = inputs[0][:2]
            self.tokens += len(update.values if stream is None else stream)


if __name__ == "__main__":
    clock = SteadyClock()
    register_module_forward_pre_hook(clock.before_forward)
    megatron_lite.pretrain(sys.argv[1:], clock=clock)
