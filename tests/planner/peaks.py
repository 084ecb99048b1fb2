"""Measuring the peak of live tensor memory, for real tensors and fake ones alike."""

import os
import weakref
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_lite import cli
from megatron_lite.arguments.parse import parse
from megatron_lite.data.batch import MicroBatch, Sample
from megatron_lite.kernels.gemm import onednn_is_faster
from megatron_lite.kernels.local import LocalKernels
from megatron_lite.model.forward_step import ForwardStep
from megatron_lite.model.gpt import GPTModel
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.group import Group
from megatron_lite.parallel.param_store import ParamStore
from megatron_lite.pipeline.executor import run_pipeline
from megatron_lite.planner.steps import microbatches_per_step
from megatron_lite.schedules.learning_rate import rates_at
from megatron_lite.spec.ranks import rank_groups


class TensorPeak(TorchDispatchMode):
    """Adds up every storage that an operator returns, from then until it is freed.

    ZeRO-2 and 3 resize storages, which is no operator, and so is watched separately.
    """

    def __init__(self):
        super().__init__()
        self.sizes, self.live, self.peak = {}, 0, 0

    def __enter__(self):
        resize = torch.UntypedStorage.resize_

        def counted(storage, size):
            resize(storage, size)
            self._count(storage)

        self._resizing = mock.patch.object(torch.UntypedStorage, "resize_", counted)
        self._resizing.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._resizing.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage):
        if id(storage) not in self.sizes:
            weakref.finalize(storage, self._free, id(storage))
        self.live += storage.nbytes() - self.sizes.get(id(storage), 0)
        self.sizes[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, self.live)

    def _free(self, key):
        self.live -= self.sizes.pop(key)


def report_peak(argv):
    """A whole job, start-up included; for `launch(main=...)`."""
    with TensorPeak() as tensors:
        code = cli.main(argv)
    print(f"\nrank {os.environ['RANK']} peak {tensors.peak}\n", end="", flush=True)
    return code


def report_fake_peak(rank, world_size, argv):
    """One whole step of one rank of a large job, on tensors that have shapes and no contents."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.testing._internal.distributed.fake_pg import FakeStore

    onednn_is_faster()  # its one trial needs real tensors
    config = parse(argv[1:], world_size=world_size).config
    config = config.with_vocabulary(config.tokenizer.vocab_size)
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)

    def group(*axes):
        ranks = next(ranks for ranks in rank_groups(config.layout, *axes) if rank in ranks)
        return Group("-".join(axes), ranks, ranks.index(rank), dist.new_group(list(ranks)))

    parallel = ParallelContext(tp=group("tp"), pp=group("pp"), dp_cp=group("dp", "cp"))
    ids = np.zeros(config.training.seq_length, dtype=np.int64)
    batches = [MicroBatch.pack([Sample.whole(ids, ids)])] * microbatches_per_step(config)
    with FakeTensorMode(allow_non_fake_inputs=True), TensorPeak() as tensors:
        model = GPTModel(
            config, parallel, LocalKernels(config.model, torch.bfloat16, parallel.device)
        )
        store = ParamStore(model.blocks, config.layout, parallel, config.optimizer.main_grads_dtype)
        optimizer = Optimizer(store, config, parallel)
        store.begin_step(len(batches))
        run_pipeline(
            ForwardStep(model, batches, iteration=1),
            parallel.pp,
            config.layout,
        )
        store.finish_grad_sync()
        optimizer.step(rates_at(config, 0), grad_factor=1.0, grad_norm=1.0)
    print(f"rank {rank} peak {tensors.peak}")
