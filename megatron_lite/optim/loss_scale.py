"""The factor on the loss that keeps fp16 gradients within range."""

from __future__ import annotations

from dataclasses import dataclass, replace

from megatron_lite.config import FP32_MAX, Config, OptimizerConfig

# So many overflows in a row, with no smaller scale left to try, mean that the run has diverged.
MAX_OVERFLOWS_AT_MIN_SCALE = 10


@dataclass(frozen=True)
class LossScale:
    value: float = 1.0
    dynamic: bool = False
    good_steps: int = 0
    credit: int = 0  # overflows that may still pass before the scale is halved
    overflows_at_minimum: int = 0

    @classmethod
    def initial(cls, config: Config) -> LossScale:
        settings = config.optimizer
        if config.kernels.dtype != "float16":
            return cls()
        if settings.loss_scale is not None:
            return cls(settings.loss_scale)
        return cls(settings.initial_loss_scale, dynamic=True, credit=settings.hysteresis)

    @property
    def can_recover(self) -> bool:
        """Whether a gradient that is not finite is a matter for the scale, and not a failure."""
        return self.dynamic and self.overflows_at_minimum < MAX_OVERFLOWS_AT_MIN_SCALE

    def after(self, finite: bool, settings: OptimizerConfig) -> LossScale:
        if not self.dynamic:
            return self
        if not finite:
            credit = self.credit - 1
            value = self.value if credit > 0 else max(self.value / 2, settings.min_loss_scale)
            stuck = self.overflows_at_minimum + (self.value <= settings.min_loss_scale)
            return LossScale(value, dynamic=True, credit=credit, overflows_at_minimum=stuck)
        if self.good_steps + 1 < settings.loss_scale_window:
            return replace(self, good_steps=self.good_steps + 1, overflows_at_minimum=0)
        value = self.value * 2 if self.value * 2 <= FP32_MAX else self.value
        return LossScale(value, dynamic=True, credit=settings.hysteresis)
