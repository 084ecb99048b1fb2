"""Warns when a sparse model's routers collapse onto a few experts.

Shapes: L sparse layers, E experts.
"""

import numpy as np
from numpy.typing import NDArray

from megatron_lite.config import Config
from megatron_lite.schedules.learning_rate import schedule_lengths
from megatron_lite.state import Step
from megatron_lite.telemetry.findings import join_first_few

_STARVED = 0.1  # of the mean load
# Loads are summed over this many steps and tokens for an expert, so that chance starves none.
_SPAN_STEPS, _SPAN_TOKENS = 10, 20
# A young router often collapses for a while, and balancing needs time to undo that.
_PATIENCE_UNBALANCED, _PATIENCE_BALANCED = 20, 200
_USUAL_COEFFICIENT = 0.01


class CollapseWatch:
    """Warns when half of a layer's experts stay starved of tokens, and says how to balance them.

    It warns again only when the number of such layers has doubled.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._tokens_LE: NDArray[np.int64] | int = 0
        self._steps = self._layers_warned_of = 0
        self._collapsed_steps_L: NDArray[np.int64] | int = 0
        self._limit_L: NDArray[np.float64] | None = None  # the starved experts that are a collapse

    def add(self, step: Step) -> str | None:
        """Count a step. Returns the warning, if one is due."""
        if step.routing is None or not step.updated:
            return None
        tokens_LE = self._tokens_LE = self._tokens_LE + np.array(step.routing.expert_tokens)
        self._steps += 1
        if self._steps < _SPAN_STEPS or tokens_LE.mean() < _SPAN_TOKENS:
            return None
        loads_LE = tokens_LE / np.maximum(tokens_LE.mean(axis=1, keepdims=True), 1)
        starved_L = (loads_LE < _STARVED).sum(axis=1)
        if self._limit_L is None:
            self._limit_L = self._limits(starved_L)
        patience = self._patience(step)
        is_collapsed_L = (starved_L >= self._limit_L) & (patience is not None)
        self._collapsed_steps_L = (self._collapsed_steps_L + self._steps) * is_collapsed_L
        self._tokens_LE = self._steps = 0

        rows = np.flatnonzero(is_collapsed_L & (self._collapsed_steps_L >= (patience or 0)))
        if len(rows) < max(1, 2 * self._layers_warned_of):
            return None
        self._layers_warned_of, worst = len(rows), rows[starved_L[rows].argmax()]
        layers = step.routing.layers
        return (
            f"WARNING: routing has collapsed in layer{'s' * (len(rows) > 1)} "
            f"{join_first_few([layers[row] for row in rows])} at iteration {step.iteration}. In "
            f"layer {layers[worst]}, {starved_L[worst]} of {loads_LE.shape[1]} experts get under "
            f"{_STARVED:.0%} of the average tokens, and the busiest gets "
            f"{loads_LE[worst].max():.1f}x. Resume or restart with {self._remedy()}."
        )

    def _limits(self, starved_at_first_L: NDArray[np.int64]) -> NDArray[np.float64]:
        experts = self._config.model.num_experts
        most = max(experts - self._config.model.moe_router_topk, 1)  # k experts always have tokens
        limit_L = np.full(len(starved_at_first_L), min(experts / 2, most))
        if self._config.checkpoint.pretrained_checkpoint or self._config.checkpoint.finetune:
            # A trained router may leave many experts idle on narrow data. It must also get worse.
            return np.maximum(limit_L, (starved_at_first_L + most) / 2)
        return limit_L

    def _patience(self, step: Step) -> float | None:
        """The steps for which a collapse must last. None while balancing is still warming up."""
        if not (self._bias_rate or any(self._coefficients)):
            return _PATIENCE_UNBALANCED
        if step.consumed_samples <= schedule_lengths(self._config).warmup:
            return None
        # Biases that move apart by twice the rate have then crossed the whole range of a sigmoid.
        return max(_PATIENCE_BALANCED, 0.5 / max(self._bias_rate, 1e-3) if self._bias_rate else 0)

    def _remedy(self) -> str:
        if self._bias_rate:
            return f"--moe-router-bias-update-rate {max(10 * self._bias_rate, 1e-3):g}"
        if any(self._coefficients):
            larger = (max(10 * c, _USUAL_COEFFICIENT) if c else 0 for c in self._coefficients)
            return "--moe-aux-loss-coeff " + " ".join(f"{c:g}" for c in larger)
        usual = f"--moe-aux-loss-coeff {_USUAL_COEFFICIENT}"
        if self._config.router.moe_router_load_balancing_type == ("aux_loss",):
            return usual
        return f"--moe-router-load-balancing-type aux_loss {usual}"

    @property
    def _bias_rate(self) -> float:
        has_bias = self._config.model.moe_router_enable_expert_bias
        return self._config.router.moe_router_bias_update_rate if has_bias else 0.0

    @property
    def _coefficients(self) -> tuple[float, ...]:
        """The coefficients of the load-balancing losses, or nothing if none is in use."""
        router = self._config.router
        return router.moe_aux_loss_coeff if router.loss_coefficients.keys() - {"z_loss"} else ()
