"""This rank's device and process groups: Megatron's `parallel_state`, passed as an argument."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from datetime import timedelta

import torch
import torch.distributed as dist

from megatron_lite.arguments.environment import Launch
from megatron_lite.clock import Recorder
from megatron_lite.config import Config
from megatron_lite.parallel.barrier import StoreBarrier
from megatron_lite.parallel.group import Group
from megatron_lite.parallel.host_group import HostGroup
from megatron_lite.parallel.rendezvous import explain_connection_errors, join_job
from megatron_lite.spec.ranks import expert_rank_groups, instance_groups, rank_groups
from megatron_lite.spec.stages import embedding_ranks


@dataclass(frozen=True)
class ParallelContext:
    """The device and groups of one rank. The defaults describe a single process on the CPU."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    recorder: Recorder = field(default_factory=Recorder)
    barrier: StoreBarrier = field(default_factory=StoreBarrier)
    world: Group = field(default_factory=lambda: Group("world"))
    tp: Group = field(default_factory=lambda: Group("tp"))
    cp: Group = field(default_factory=lambda: Group("cp"))
    pp: Group = field(default_factory=lambda: Group("pp"))
    dp_cp: Group = field(default_factory=lambda: Group("dp-cp"))  # replicas of the same weights
    ep: Group = field(default_factory=lambda: Group("ep"))  # ETP x EP: all of a layer's experts
    etp: Group = field(default_factory=lambda: Group("etp"))  # for the experts' LoRA adapters
    edp: Group | None = None  # replicas of the same experts; None where those are `dp_cp`
    # With several optimizer instances: the replicas within this rank's, and its peers across them.
    dp_cp_within: Group | None = None
    dp_cp_across: Group | None = None
    edp_within: Group | None = None
    edp_across: Group | None = None
    stage: Group = field(default_factory=lambda: Group("stage"))  # one stage, for FP8's amax
    kv: Group = field(default_factory=lambda: Group("kv"))  # replicas of a KV head under GQA
    embedding: Group = field(default_factory=lambda: Group("embedding"))  # its copies, under PP
    host: HostGroup = field(default_factory=lambda: HostGroup("host"))  # all ranks
    dp: HostGroup = field(default_factory=lambda: HostGroup("dp"))  # only for the data loader

    @property
    def rank(self) -> int:
        return self.world.rank

    @property
    def expert_dp(self) -> Group:
        return self.edp or self.dp_cp

    def instance_groups(self, of_experts: bool) -> tuple[Group, Group]:
        """The replicas within this rank's optimizer instance, and those across the instances."""
        if of_experts:
            return self.edp_within or self.expert_dp, self.edp_across or Group("edp-across")
        return self.dp_cp_within or self.dp_cp, self.dp_cp_across or Group("dp-cp-across")

    @property
    def groups(self) -> list[Group | HostGroup]:
        values = (getattr(self, member.name) for member in fields(self))
        return [value for value in values if isinstance(value, Group | HostGroup)]


@contextmanager
def init_distributed(
    config: Config,
    launch: Launch,
    device: torch.device,
    recorder: Recorder,
    barrier: StoreBarrier | None = None,
) -> Iterator[ParallelContext]:
    """Create the process groups. An existing default group is reused, and left open on exit.

    `barrier` is that of the job's rendezvous, if the caller has made it.
    """
    if config.layout.world_size == 1:
        yield ParallelContext(device, recorder, pp=Group("pp", recorder=recorder))
        return
    timeout = timedelta(minutes=config.cluster.distributed_timeout_minutes)
    barrier = barrier or join_job(launch, timeout.total_seconds())
    owns_default_group = not dist.is_initialized()
    with explain_connection_errors(device):
        if owns_default_group:
            cuda = device.type == "cuda"
            dist.init_process_group(
                "nccl" if cuda else "gloo",
                store=barrier.store,
                rank=launch.rank,
                world_size=launch.world_size,
                timeout=timeout,
                device_id=device if cuda else None,
            )
        context = _create_groups(config, launch.rank, device, recorder, barrier, timeout)
    yield context
    # Skipped after a failure: peers may be stuck in a collective, and closing would wait for them.
    if owns_default_group:
        barrier.wait()
        dist.destroy_process_group()


def _create_groups(
    config: Config,
    rank: int,
    device: torch.device,
    recorder: Recorder,
    barrier: StoreBarrier,
    timeout: timedelta,
) -> ParallelContext:
    layout = config.layout

    def create(name: str, groups: Sequence[tuple[int, ...]]) -> Group:
        own = Group(name, (rank,), recorder=recorder)
        # Every rank must call `new_group` for every group, and groups do not inherit the timeout.
        for ranks in groups:
            if len(ranks) > 1:
                handle = dist.new_group(list(ranks), timeout=timeout)
                if rank in ranks:
                    own = Group(name, ranks, ranks.index(rank), handle, recorder)
        return own

    def split(name: str, groups: Sequence[tuple[int, ...]], count: int) -> list[Group | None]:
        if count == 1:
            return [None, None]
        within, across = instance_groups(groups, count)
        return [create(f"{name}-within", within), create(f"{name}-across", across)]

    def on_host(name: str, groups: Sequence[tuple[int, ...]]) -> HostGroup:
        ranks = next(ranks for ranks in groups if rank in ranks)
        return HostGroup(name, ranks, ranks.index(rank), barrier, timeout.total_seconds(), secret)

    all_ranks = tuple(range(layout.world_size))
    world = Group("world", all_ranks, rank, dist.group.WORLD, recorder)
    secret = _shared_secret(world, device)
    tensor_groups, pipelines = rank_groups(layout, "tp"), rank_groups(layout, "pp")
    copies = max(1, layout.tp // config.model.num_query_groups)
    kv = [ranks[i : i + copies] for ranks in tensor_groups for i in range(0, layout.tp, copies)]
    is_sparse = config.model.num_experts > 0
    has_own_replicas = is_sparse and (layout.ep, layout.expert_tp) != (1, layout.tp)
    holders = embedding_ranks(config)
    replicas, expert_replicas = rank_groups(layout, "dp", "cp"), expert_rank_groups(layout, "edp")
    dp_cp_within, dp_cp_across = split("dp-cp", replicas, layout.optimizer_instances)
    expert_instances = layout.expert_optimizer_instances if is_sparse else 1
    edp_within, edp_across = split("edp", expert_replicas, expert_instances)
    context = ParallelContext(
        device,
        recorder,
        barrier,
        world=world,
        tp=create("tp", tensor_groups),
        cp=create("cp", rank_groups(layout, "cp")),
        pp=create("pp", pipelines),
        dp_cp=create("dp-cp", replicas),
        ep=create("ep", expert_rank_groups(layout, "etp", "ep") if is_sparse else []),
        etp=create("etp", expert_rank_groups(layout, "etp") if is_sparse and config.lora else []),
        edp=create("edp", expert_replicas) if has_own_replicas else None,
        dp_cp_within=dp_cp_within,
        dp_cp_across=dp_cp_across,
        edp_within=edp_within,
        edp_across=edp_across,
        stage=create("stage", rank_groups(layout, "tp", "cp", "dp") if config.kernels.fp8 else []),
        kv=create("kv", kv),
        embedding=create("embedding", [tuple(p[i] for i in holders) for p in pipelines]),
        host=on_host("host", [all_ranks]),
        dp=on_host("dp", rank_groups(layout, "dp")),
    )
    # NCCL needs every member in a group's first operation, and a P2P batch involves only some.
    context.pp.all_reduce_(torch.zeros(1, device=device))
    return context


def _shared_secret(world: Group, device: torch.device) -> bytes:
    """Random bytes that only the ranks of this job know."""
    own = torch.tensor([secrets.randbits(32) for _ in range(8)], device=device)
    return str(world.all_reduce_(own).tolist()).encode()
