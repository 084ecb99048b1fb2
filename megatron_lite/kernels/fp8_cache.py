"""The state of the FP8 copies that Transformer Engine keeps of a model's weights."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor


@dataclass(eq=False)
class Fp8WeightCache:
    """Tells all of a model's FP8 layers whether to quantise their weights or reuse the last copy.

    `refresh` becomes Transformer Engine's `is_first_microbatch`. That also makes the same
    microbatch's backward pass overwrite `main_grad` instead of adding to it, which is right because
    every pipeline schedule runs a layer's backward passes in the order of its forward passes.
    """

    refresh: bool | None = False  # None: quantise at every use, and always add to `main_grad`
    in_fp8_region: bool = False  # evaluation is outside it, and reads the 16-bit weights

    def attach(self, weights: Iterable[Tensor]) -> None:
        """Mark these weights as having an FP8 copy, which `fp8_cache_of` then reports."""
        if self.refresh is not None:
            for weight in weights:
                vars(weight)["fp8_cache"] = self

    def replaces_weights(self, in_backward: bool) -> bool:
        """Whether the forward pass that is running, or its backward pass, reads only the copies."""
        return self.in_fp8_region and (in_backward or not self.refresh)


def fp8_cache_of(weight: Tensor) -> Fp8WeightCache | None:
    cache: Fp8WeightCache | None = vars(weight).get("fp8_cache")
    return cache
