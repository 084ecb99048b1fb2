"""Type-checked access to a config.json, which remembers the keys that were looked at."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from megatron_lite.errors import ConfigError


@dataclass(frozen=True)
class ConfigReader:
    """Reads the keys of one JSON object. Every error names the key and its value."""

    given: dict[str, Any]
    location: str
    defaults: dict[str, Any]  # what transformers assumes for absent keys
    path: str = ""  # of a nested object, such as "rope_scaling."
    seen: set[str] = field(default_factory=set)  # with their paths; an object's ends in a dot

    def size(self, key: str, default: int | None = None, limit: int = 2**31, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= limit:
            raise self.refuse(key, f"it must be a whole number from {least} to {limit}")
        return value

    def number(self, key: str, default: float | None = None, below: float = 1e30) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < below:
            raise self.refuse(key, f"it must be a number from 0 to below {below:g}")
        return float(value)

    def positive(self, key: str, default: float | None = None) -> float:
        if not (value := self.number(key, default)):
            raise self.refuse(key, "it must be above 0")
        return value

    def flag(self, key: str) -> bool:
        return bool(self.choice(key, False, True))

    def choice(self, key: str, *supported: Any) -> Any:
        """The first of the supported values is the default. A switch that is null is off."""
        is_off = supported[0] is True and key in self.given
        if (value := self.get(key, False if is_off else supported[0])) not in supported:
            raise self.refuse(key, f"supported: {', '.join(map(repr, dict.fromkeys(supported)))}")
        return value

    def nested(self, key: str, default: dict[str, Any] | None = None) -> "ConfigReader":
        """A reader of the object under `key`, which is empty if there is none."""
        if not isinstance(value := self.get(key, default) or {}, dict):
            raise self.refuse(key, "it must be an object")
        self.seen.add(path := f"{self.path}{key}.")
        return replace(self, given=value, defaults={}, path=path)

    def get(self, key: str, default: Any = None) -> Any:
        """`default` stands in for a null, and for an absent key of which nothing is assumed."""
        self.seen.add(self.path + key)
        value = self.given.get(key, self.defaults.get(key))
        return default if value is None else value

    def unread(self) -> Iterator[tuple[str, Any]]:
        """The path and value of each key that is not null and that nothing has looked at."""
        for key, value in self.given.items():
            if f"{self.path}{key}." in self.seen and value:
                yield from self.nested(key).unread()
            elif self.path + key not in self.seen and value is not None:
                yield self.path + key, value

    def refuse(self, key: str, reason: str) -> ConfigError:
        values = self.defaults | self.given
        what = f"= {values[key]!r:.80} is not supported" if key in values else "is absent"
        name = f"{self.path}{key}"[:80]
        return ConfigError(f"config.json of {self.location}: {name} {what} ({reason}).")
