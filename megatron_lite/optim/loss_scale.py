"""The factor on the loss that keeps fp16 gradients within range."""

from __future__ import annotations

from dataclasses import dataclass, replace

from megatron_lite.config import Config, OptimizerConfig


@dataclass(frozen=True)
class LossScale:
    value: float = 1.0
    dynamic: bool = False
    good_steps: int = 0
    credit: int = 0  # overflows that may still pass before the scale is halved

    @classmethod
    def initial(cls, config: Config) -> LossScale:
        settings = config.optimizer
        if config.kernels.dtype != "float16":
            return cls()
        if settings.loss_scale is not None:
            return cls(settings.loss_scale)
        return cls(settings.initial_loss_scale, dynamic=True, credit=settings.hysteresis)

    def after(self, finite: bool, settings: OptimizerConfig) -> LossScale:
        if not self.dynamic:
            return self
        if not finite:
            credit = self.credit - 1
            value = self.value if credit > 0 else max(self.value / 2, settings.min_loss_scale)
            return replace(self, value=value, good_steps=0, credit=credit)
        if self.good_steps + 1 < settings.loss_scale_window:
            return replace(self, good_steps=self.good_steps + 1)
        return replace(self, value=self.value * 2, good_steps=0, credit=settings.hysteresis)
