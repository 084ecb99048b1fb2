"""Runs one rank's pipeline schedule. Without a pipeline, that is a schedule with no messages."""

from collections import deque
from contextlib import nullcontext
from typing import Protocol

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from megatron_lite.config import ParallelConfig
from megatron_lite.kernels.wgrad_queue import DeferredWgrads, WgradQueue
from megatron_lite.parallel.group import AsyncHandle, Group
from megatron_lite.schedules.pipeline import P2PBatch, Task, WgradTask, plan_pipeline

# Batches of messages that may be under way at once. Each holds on to the tensors that it sends.
MAX_PENDING_P2P = 2


class StageRunner(Protocol):
    """What the schedule needs of a forward step: this rank's model chunks, and the microbatches."""

    forward_only: bool

    def __len__(self) -> int: ...

    def recv_buffer(self, chunk: int, microbatch: int, backward: bool) -> Tensor:
        """A buffer for a chunk's input, or in backward for the gradient of its output."""

    def forward(
        self, chunk: int, microbatch: int, x: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The chunk's output and, at the end of the model, the gradient of that output.

        It marks `x` as requiring a gradient, unless all of the model before it is frozen.
        """

    def wgrad_queue(self, chunk: int) -> WgradQueue | None:
        """The queue of a chunk that defers weight gradients. Only a backward pass asks for it."""


def run_pipeline(runner: StageRunner, pp: Group, layout: ParallelConfig) -> None:
    shape = (pp.size, layout.virtual_stages, len(runner), layout.microbatch_group_size)
    zero_bubble = layout.pipeline_schedule == "zero-bubble"
    plan = plan_pipeline(*shape, runner.forward_only, zero_bubble)[pp.rank]
    sent = {task for action in plan if isinstance(action, P2PBatch) for _, task in action.sends}
    executor = _Executor(runner, pp, sent)
    for action in plan:
        if isinstance(action, P2PBatch):
            executor.communicate(action)
        elif isinstance(action, WgradTask):
            executor.weight_gradients(action)
        elif action.backward:
            executor.backward(action)
        else:
            executor.forward(action)
    executor.wait_until_pending(0)


class _Executor:
    def __init__(self, runner: StageRunner, pp: Group, sent: set[Task]) -> None:
        self.runner, self.pp, self.recorder, self.sent = runner, pp, pp.recorder, sent
        self.inbox: dict[Task, tuple[Tensor, AsyncHandle | None]] = {}
        self.outbox: dict[Task, Tensor] = {}
        self.pending: deque[AsyncHandle] = deque()
        self.graphs: dict[Task, tuple[Tensor | None, GradientEdge | None]] = {}
        self.deferred: dict[WgradTask, DeferredWgrads] = {}

    def forward(self, task: Task) -> None:
        x = self._receive(task, "forward-recv") if task in self.inbox else None
        with self.recorder.compute("forward-compute", task.microbatch):
            output, gradient = self.runner.forward(task.chunk, task.microbatch, x)
        if task in self.sent:
            self.outbox[task] = output.detach()
        if not self.runner.forward_only:
            backward = task._replace(backward=True)
            # Keeping the edge into the graph, and not the output, frees the output once sent.
            self.graphs[backward] = (x, get_gradient_edge(output) if output.requires_grad else None)
            if gradient is not None:
                self.inbox[backward] = (gradient, None)

    def backward(self, task: Task) -> None:
        gradient = self._receive(task, "backward-recv") if task in self.inbox else None
        x, edge = self.graphs.pop(task)
        queue = self.runner.wgrad_queue(task.chunk)
        deferring = queue.deferring() if queue else nullcontext()
        with self.recorder.compute("backward-compute", task.microbatch), deferring as deferred:
            if edge is not None and gradient is not None:
                torch.autograd.backward([edge], [gradient])
        if deferred:
            self.deferred[WgradTask(task.chunk, task.microbatch)] = deferred
        if x is not None:
            # Frozen stages need no gradient, but their schedule still expects a message.
            self.outbox[task] = x.detach() if x.grad is None else x.grad.contiguous()

    def weight_gradients(self, task: WgradTask) -> None:
        if deferred := self.deferred.pop(task, None):
            with self.recorder.compute("backward-compute", task.microbatch):
                deferred.run()

    def communicate(self, batch: P2PBatch) -> None:
        buffers = {task: self.runner.recv_buffer(*task) for _, task in batch.receives}
        pending = self.pp.batch_isend_irecv(
            [(peer, self.outbox.pop(task)) for peer, task in batch.sends],
            [(peer, buffers[task]) for peer, task in batch.receives],
        )
        self.inbox |= {task: (buffer, pending) for task, buffer in buffers.items()}
        self.pending.append(pending)
        self.wait_until_pending(MAX_PENDING_P2P)

    def wait_until_pending(self, keep: int) -> None:
        while len(self.pending) > keep:
            self.pending.popleft().wait()

    def _receive(self, task: Task, timer: str) -> Tensor:
        """Wait for a message only now that it is needed, so that it travels during other work."""
        tensor, pending = self.inbox.pop(task)
        if pending:
            with self.recorder.span(timer):
                pending.wait()
        return tensor
