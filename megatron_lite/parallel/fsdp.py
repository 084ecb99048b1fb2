"""ZeRO-2 and ZeRO-3: a layer's whole gradients and weights exist only while that layer runs.

A pass through a model chunk is a sequence of segments, as its `Route` lists them. Entering one, in
either direction, frees what the last one used, and starts the all-gather for the next. No step
depends on the data, so all replicas issue the same collectives in the same order.
Gradients that the zero-bubble schedule defers go through the same steps, when they are computed.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from megatron_lite.clock import Recorder
from megatron_lite.kernels.wgrad_queue import WgradQueue
from megatron_lite.parallel.buckets import ParamAndGradBucket, ParamBucket
from megatron_lite.parallel.group import AsyncHandle
from megatron_lite.parallel.sharded_module import Route, Segment, ShardedModule


@dataclass(frozen=True)
class _Needs:
    """The buckets that must be whole while one segment runs in one direction."""

    weights: Sequence[ParamBucket] = ()
    grads: Sequence[ParamAndGradBucket] = ()
    prefetch: Sequence[ParamBucket] = ()  # the weights of the segment that runs next

    def beside_fp8_copies(self, in_backward: bool) -> "_Needs":
        """Under --fp8-param-gather, training gathers a matrix only to quantise it, once a step."""

        def is_read(bucket: ParamBucket) -> bool:
            cache = bucket.sharding.fp8_cache
            return not (cache and cache.replaces_weights(in_backward))

        weights, prefetch = (list(filter(is_read, each)) for each in (self.weights, self.prefetch))
        return _Needs(weights, self.grads, prefetch)


@dataclass(frozen=True)
class _Plan:
    """The needs along one route. A segment with no matrices has none, and changes nothing."""

    forward: dict[Segment, _Needs]
    inference: dict[Segment, _Needs]  # a forward pass that no backward pass follows
    backward: dict[Segment, _Needs]  # by the segment that follows it in the forward pass
    kept: frozenset[ParamBucket]  # a tied embedding, which the route needs at both of its ends


class FullSharding:
    """Makes `buckets` whole in their turn. They are those with transient weights or gradients."""

    def __init__(
        self, buckets: Sequence[ParamBucket], wgrads: WgradQueue, recorder: Recorder
    ) -> None:
        self._buckets, self._wgrads, self._recorder = buckets, wgrads, recorder
        self._plan = cache(self._make_plan)
        self._kept: set[ParamBucket] = set()
        self._gathered: dict[ParamBucket, AsyncHandle] = {}
        self._grads = _GradientReducer(self._kept)
        self._deferred_grads = _GradientReducer(self._kept)

    def before_forward(self, segment: Segment, route: Route) -> Callable[[], None] | None:
        """Prepare a segment. Returns what to call once backward has come back through it."""
        plan = self._plan(route)
        self._kept |= plan.kept
        if needs := (plan.forward if torch.is_grad_enabled() else plan.inference).get(segment):
            self._provide(needs.beside_fp8_copies(in_backward=False))
        if needs := plan.backward.get(segment):
            return partial(self._provide, needs.beside_fp8_copies(in_backward=True))
        return None

    def release_weights(self) -> None:
        self._keep_weights(())

    def finish_grads(self) -> None:
        """Reduce what is left, so that each rank's shards have the sum over its instance."""
        self.release_weights()
        self._kept.clear()
        self._grads.finish()
        self._deferred_grads.finish()

    def _provide(self, needs: _Needs) -> None:
        self._keep_weights([*needs.weights, *needs.prefetch, *self._kept])
        for bucket in (*needs.weights, *needs.prefetch):
            if bucket not in self._gathered:
                self._gathered[bucket] = bucket.gather_weights()
        # After the all-gathers: a group's collectives run in order, and those are needed first.
        deferred = [bucket for bucket in needs.grads if bucket.shards[0].is_deferred]
        self._switch(self._grads, [bucket for bucket in needs.grads if bucket not in deferred])
        self._wgrads.submit(partial(self._switch, self._deferred_grads, deferred))
        if needs.weights:
            with self._recorder.span("params-all-gather"):
                for bucket in needs.weights:
                    self._gathered[bucket].wait()

    def _switch(self, reducer: "_GradientReducer", buckets: Sequence[ParamAndGradBucket]) -> None:
        if reducer.is_reducing:
            with self._recorder.span("all-grads-sync"):
                reducer.wait()
        reducer.switch_to(buckets)

    def _keep_weights(self, wanted: Sequence[ParamBucket]) -> None:
        for bucket in [bucket for bucket in self._gathered if bucket not in wanted]:
            self._gathered.pop(bucket).wait()
            bucket.free_weights()

    def _make_plan(self, route: Route) -> _Plan:
        output = _matrices([route.output] if route.output else [])

        def matrices(modules: Sequence[ShardedModule]) -> set[Tensor]:
            # The head holds the output layer, but only the loss uses it.
            uses_output = (m for m in modules if m.is_lookup or m is route.output)
            return _matrices(modules) - output | _matrices(uses_output)

        def buckets(modules: Iterable[ShardedModule]) -> list[ParamBucket]:
            used = matrices(list(modules))
            return [b for b in self._buckets if any(s.parameter in used for s in b.shards)]

        def weights(modules: Iterable[ShardedModule]) -> list[ParamBucket]:
            return [bucket for bucket in buckets(modules) if bucket.sharding.weights]

        def grads(segment: Segment) -> list[ParamAndGradBucket]:
            trained = (b for b in buckets(segment) if isinstance(b, ParamAndGradBucket))
            return [bucket for bucket in trained if bucket.sharding.grads]

        segments = [segment for segment in route.segments if matrices(segment)]
        following = dict(zip(route.segments, route.segments[1:], strict=False))
        read_forward = [weights(segment) for segment in segments]
        read_backward = [weights(m for m in segment if not m.is_lookup) for segment in segments]
        forward, inference, backward = {}, {}, {}
        kept: set[ParamBucket] = set()
        for index, segment in enumerate(segments):
            own, before = read_forward[index], read_backward[index - 1] if index else []
            after = read_forward[index + 1] if index + 1 < len(segments) else []
            forward[segment] = inference[segment] = _Needs(own, (), after)
            if route.output in segment:  # the fused loss adds its gradient, and backward begins
                forward[segment] = _Needs(own, grads(segment), before)
                earlier = [module for other in segments[:index] for module in other]
                kept = set(buckets(earlier)).intersection(buckets(segment))
            if segment in following:
                backward[following[segment]] = _Needs(read_backward[index], grads(segment), before)
        return _Plan(forward, inference, backward, frozenset(kept))


class _GradientReducer:
    """Holds the whole gradients of one segment, while those of the last are reduce-scattered."""

    def __init__(self, kept: set[ParamBucket]) -> None:
        self._kept = kept
        self._filling: list[ParamAndGradBucket] = []
        self._reductions: dict[ParamAndGradBucket, AsyncHandle] = {}

    @property
    def is_reducing(self) -> bool:
        return bool(self._reductions)

    def wait(self) -> None:
        for bucket, reduction in self._reductions.items():
            reduction.wait()
            bucket.free_grads()
        self._reductions = {}

    def switch_to(self, buckets: Sequence[ParamAndGradBucket]) -> None:
        """Start to reduce the gradients that are complete, and give `buckets` zeroed ones."""
        self.wait()
        done = [b for b in self._filling if b not in buckets and b not in self._kept]
        self._reductions = {bucket: bucket.reduce_within() for bucket in done}
        self._filling = [bucket for bucket in self._filling if bucket not in done]
        for bucket in buckets:
            if bucket not in self._filling:
                bucket.allocate_grads()
                self._filling.append(bucket)

    def finish(self) -> None:
        self.switch_to(())
        self.wait()


def _matrices(modules: Iterable[ShardedModule]) -> set[Tensor]:
    return {s.parameter for module in modules for s in module.shard_specs() if s.is_matrix}
