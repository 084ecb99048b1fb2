"""Runs one rank's pipeline plan. A job with no pipeline is a plan with no messages."""

from collections import deque
from typing import Protocol

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from megatron_lite.config import ParallelConfig
from megatron_lite.parallel.group import AsyncHandle, Group
from megatron_lite.schedules.pipeline import P2PBatch, Task, plan_pipeline

# Batches of messages that may be under way at once. Each holds on to the tensors that it sends.
MAX_PENDING_P2P = 2


class Stages(Protocol):
    """This rank's chunks of the model, with the microbatches to run through them."""

    forward_only: bool

    def __len__(self) -> int: ...

    def empty(self, microbatch: int) -> Tensor:
        """A buffer of the shape that this microbatch has between stages."""

    def forward(
        self, chunk: int, microbatch: int, x: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The chunk's output and, at the end of the model, the gradient of that output."""


def run_pipeline(stages: Stages, pp: Group, layout: ParallelConfig) -> None:
    shape = (pp.size, layout.virtual_stages, len(stages), layout.microbatch_group_size)
    plan = plan_pipeline(*shape, stages.forward_only)[pp.rank]
    sent = {task for action in plan if isinstance(action, P2PBatch) for _, task in action.sends}
    executor = _Executor(stages, pp, sent)
    for action in plan:
        if isinstance(action, P2PBatch):
            executor.exchange(action)
        elif action.backward:
            executor.backward(action)
        else:
            executor.forward(action)
    executor.drain(0)


class _Executor:
    def __init__(self, stages: Stages, pp: Group, sent: set[Task]) -> None:
        self.stages, self.pp, self.recorder, self.sent = stages, pp, pp.recorder, sent
        self.inbox: dict[Task, tuple[Tensor, AsyncHandle | None]] = {}
        self.outbox: dict[Task, Tensor] = {}
        self.open: deque[AsyncHandle] = deque()
        self.graphs: dict[Task, tuple[Tensor | None, GradientEdge]] = {}

    def forward(self, task: Task) -> None:
        x = self._receive(task, "forward-recv") if task in self.inbox else None
        if x is not None:
            x.requires_grad_(not self.stages.forward_only)
        with self.recorder.compute("forward-compute", task.microbatch):
            output, gradient = self.stages.forward(task.chunk, task.microbatch, x)
        if task in self.sent:
            self.outbox[task] = output.detach()
        if not self.stages.forward_only:
            backward = task._replace(backward=True)
            # Keeping the edge into the graph, and not the output, frees the output once sent.
            self.graphs[backward] = (x, get_gradient_edge(output))
            if gradient is not None:
                self.inbox[backward] = (gradient, None)

    def backward(self, task: Task) -> None:
        gradient = self._receive(task, "backward-recv")
        x, edge = self.graphs.pop(task)
        with self.recorder.compute("backward-compute", task.microbatch):
            torch.autograd.backward([edge], [gradient])
        if x is not None:
            assert x.grad is not None
            self.outbox[task] = x.grad.contiguous()

    def exchange(self, batch: P2PBatch) -> None:
        buffers = {task: self.stages.empty(task.microbatch) for _, task in batch.receives}
        pending = self.pp.batch_isend_irecv(
            [(peer, self.outbox.pop(task)) for peer, task in batch.sends],
            [(peer, buffers[task]) for peer, task in batch.receives],
        )
        self.inbox |= {task: (buffer, pending) for task, buffer in buffers.items()}
        self.open.append(pending)
        self.drain(MAX_PENDING_P2P)

    def drain(self, keep: int) -> None:
        while len(self.open) > keep:
            self.open.popleft().wait()

    def _receive(self, task: Task, timer: str) -> Tensor:
        """Wait for a message only now that it is needed, so that it travels during other work."""
        tensor, pending = self.inbox.pop(task)
        if pending:
            with self.recorder.span(timer):
                pending.wait()
        return tensor
