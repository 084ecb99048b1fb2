"""Where a torch optimizer keeps what a resume needs. That is often more than `state[parameter]`.

It may also count steps in its groups, under a name in `state`, or in an attribute, and it may wrap
another optimizer, as Lookahead does.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

_NOT_STATE = ("params", "param_names", "lr", "weight_decay")  # of a group


class TrackedOptimizer:
    """Remembers the values that an optimizer was built with. Only those that change are state."""

    def __init__(self, optimizer: Optimizer, outer: tuple[Optimizer, ...] = ()) -> None:
        self.optimizer, self._attributes = optimizer, dict(vars(optimizer))
        self.groups = [(group, dict(group)) for group in optimizer.param_groups if group["params"]]
        self._group_of = {p: pair for pair in self.groups for p in pair[0]["params"]}
        self._has_own_state = all(each.state is not optimizer.state for each in outer)
        self._inner = {
            name: TrackedOptimizer(value, (*outer, optimizer))
            for name, value in self._attributes.items()
            if isinstance(value, Optimizer) and value not in (*outer, optimizer)
        }

    @property
    def _state(self) -> dict[Any, Any]:
        return self.optimizer.state

    def states(self) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        """Each parameter's state, with a copy of what all share, since layouts part them."""
        named = {key: value for key, value in self._state.items() if isinstance(key, str)}
        changed = _changed(vars(self.optimizer), self._attributes)
        numbers = {key: value for key, value in changed.items() if isinstance(value, int | float)}
        inner = {name: dict(each.states()) for name, each in self._inner.items()}
        for parameter, (now, initial) in self._group_of.items():
            group = {k: v for k, v in _changed(now, initial).items() if k not in _NOT_STATE}
            wrapped = {name: of[parameter] for name, of in inner.items() if parameter in of}
            values = {"group": group, "attributes": numbers, "inner": wrapped}
            if self._has_own_state:
                values |= {"state": self._state.get(parameter, {}), "named": named}
            yield parameter, {key: value for key, value in values.items() if value}

    def restore(self, states: Mapping[Tensor, Mapping[str, Any]]) -> None:
        for parameter, (group, _) in self._group_of.items():
            values = states.get(parameter, {})
            if values.get("state"):
                self._state[parameter] = values["state"]
            self._state.update(values.get("named", {}))
            group.update(values.get("group", {}))
            vars(self.optimizer).update(values.get("attributes", {}))
        for name, inner in self._inner.items():
            inner.restore({p: of.get("inner", {}).get(name, {}) for p, of in states.items()})


def _changed(now: Mapping[str, Any], initial: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in now.items() if value is not initial.get(key)}
