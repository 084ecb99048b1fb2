"""Record the communication of real ranks, and check its order as NCCL would need it.

gloo runs each process group on threads of its own and buffers sends, so it forgives two ranks that
use two groups in opposite orders. NCCL may not: its operations can block a GPU's queue until every
peer has reached them. `find_deadlock` replays the ranks' logs under that strictest rule.
"""

import pickle
import re
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from megatron_lite import cli
from tests.support import launch

# The methods of torch's ProcessGroup that communicate. Their exact names vary between releases.
COMMUNICATES = re.compile(r"_?(all_?(reduce|gather|to_?all)|reduce|broadcast|gather|scatter|barr)")


@dataclass(frozen=True)
class Collective:
    group: str  # torch's name for the process group, which is the same on all of its ranks
    ranks: tuple
    kind: str
    tensors: tuple  # each one's element count and dtype
    splits: tuple = field(default=(), compare=False)  # rows received from, and sent to, each rank


@dataclass(frozen=True)
class Message:
    group: str
    source: int
    destination: int
    tensor: tuple


@dataclass(frozen=True)
class P2PBatch:
    messages: tuple


@dataclass(frozen=True)
class Wait:
    operation: Collective | P2PBatch


def record_communication():
    """From now on, append what this process issues and waits for to the list that is returned.

    It wraps torch's own process group, so it sees all communication, whoever starts it.
    """
    log, pending = [], {}

    def collective(kind, original):
        def recorded(group, *args, **kwargs):
            # Only the root of a gather or a scatter has the list of all ranks' tensors.
            operands = {"gather": args[1:2], "scatter": args[:1]}.get(kind, args)
            tensors = [x for x in tree_leaves(operands) if isinstance(x, torch.Tensor)]
            ranks = tuple(dist.get_process_group_ranks(group))
            splits = tuple(args[2:4]) if kind.startswith("all_to_all") and args[2] else ()
            if splits:  # only the rows' width is the same on all ranks
                tensors = [x.new_empty(x.shape[1:]) for x in tensors]
            sizes = tuple(map(_describe, tensors))
            operation = Collective(group.group_name, ranks, kind, sizes, splits)
            log.append(operation)
            work = original(group, *args, **kwargs)
            pending[work] = operation
            return work

        return recorded

    def batch_isend_irecv(operations, original=dist.batch_isend_irecv):
        messages = []
        for op in operations:
            ends = (dist.get_rank(), op.peer)[:: 1 if op.op is dist.isend else -1]
            messages.append(Message(op.group.group_name, *ends, _describe(op.tensor)))
        log.append(P2PBatch(tuple(messages)))
        works = original(operations)
        pending[works[0]] = log[-1]
        return works

    def wait(work, *args, original=dist.Work.wait):
        if work in pending:
            log.append(Wait(pending.pop(work)))
        return original(work, *args)

    for name in filter(COMMUNICATES.match, dir(dist.ProcessGroup)):
        setattr(dist.ProcessGroup, name, collective(name, getattr(dist.ProcessGroup, name)))
    dist.batch_isend_irecv, dist.Work.wait = batch_isend_irecv, wait
    return log


def _describe(tensor):
    return tensor.numel(), str(tensor.dtype)


def communication_of(*flags, ranks, main=cli.main, **options):
    """Each rank's log of a whole job."""
    with tempfile.TemporaryDirectory() as name:
        launch(*flags, ranks=ranks, main=partial(_recording, Path(name), main), **options)
        return [pickle.loads(Path(name, str(rank)).read_bytes()) for rank in range(ranks)]


def _recording(folder, main, argv):
    log = record_communication()
    code = main(argv)
    (folder / str(dist.get_rank())).write_bytes(pickle.dumps(log))
    return code


def find_deadlock(logs):
    """Where each rank is stuck, if each operation blocks until all of its peers have reached it.

    An empty result means that one order of all operations agrees with every rank's own. Members of
    a collective, and the two ends of a message, must also agree on sizes and dtypes.
    """
    queues = [iter([event for event in log if not isinstance(event, Wait)]) for log in logs]
    heads = [next(queue, None) for queue in queues]

    def advance(*ranks):
        for rank in ranks:
            heads[rank] = next(queues[rank], None)

    def first_message(rank, like):
        """Messages have no tags: between two ranks, each way, they match in the order listed."""
        messages = heads[rank].messages if isinstance(heads[rank], P2PBatch) else ()
        channel = (like.group, like.source, like.destination)
        return next((m for m in messages if (m.group, m.source, m.destination) == channel), None)

    def step(rank):
        head = heads[rank]
        if isinstance(head, Collective) and all(heads[peer] == head for peer in head.ranks):
            if head.splits:
                received, sent = zip(*(heads[peer].splits for peer in head.ranks), strict=True)
                if list(map(tuple, received)) != list(zip(*sent, strict=True)):
                    return False
            advance(*head.ranks)
            return True
        for message in head.messages if isinstance(head, P2PBatch) else ():
            ends = (message.source, message.destination)
            if all(first_message(end, message) == message for end in ends):
                for end in ends:
                    left = list(heads[end].messages)
                    left.remove(message)
                    heads[end] = P2PBatch(tuple(left))
                    if not left:
                        advance(end)
                return True
        return False

    while any(step(rank) for rank in range(len(logs))):
        pass
    return {rank: head for rank, head in enumerate(heads) if head is not None}
