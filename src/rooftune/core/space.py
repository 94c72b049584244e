"""Configs, and the spaces that they come from."""

import inspect
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any


class ConfigError(ValueError):
    """A config that cannot run this problem. The message gives the reason."""


class Config(Mapping[str, Any]):
    """A read-only, hashable mapping from parameter to value."""

    __slots__ = ("_values",)

    def __init__(self, values: Mapping[str, Any] | Iterable[tuple[str, Any]] = ()) -> None:
        self._values = dict(values)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(frozenset(self._values.items()))

    def __repr__(self) -> str:
        return repr(self._values)

    def __reduce__(self) -> tuple:
        return Config, (self._values,)


def plain(value: Any) -> Any:
    """A parameter's value as JSON holds it. What JSON has no form for, such as a dtype, goes by its name."""
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    text = getattr(value, "__name__", None) or str(value)
    if text == object.__repr__(value):
        text = f"{type(value).__name__}({getattr(value, '__dict__', '')})"
    return re.sub(r" at 0x[0-9a-f]+", "", text)  # an address would differ in the next process


def _frozen(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_frozen, value))
    return value.item() if type(value).__module__ == "numpy" and not isinstance(value, type) else value


def first_refusal(constraints: Mapping[str, Callable[..., Any]], config: Mapping[str, Any], problem: Any) -> int | None:
    """The place of the first constraint that a config fails. A default rule reports the furthest that any reached."""
    return next((place for place, test in enumerate(constraints.values()) if not test(config, problem)), None)


class Space:
    """Every combination of some parameters' values, less those that a constraint refuses.

    A constraint is a reason and a test that valid configs pass. The test takes the config, and, if it has
    more than one parameter, the problem as well.
    """

    def __init__(
        self, parameters: Mapping[str, Iterable[Any]], constraints: Mapping[str, Callable[..., Any]] | None = None
    ) -> None:
        if not isinstance(parameters, Mapping):
            raise TypeError("space must map each parameter to a list of its values")
        self.parameters: dict[str, tuple] = {}
        for name, values in parameters.items():
            if isinstance(values, str) or not isinstance(values, Iterable):
                raise TypeError(f"space[{name!r}] must be a list of values, such as [{values!r}]")
            self.parameters[name] = tuple(dict.fromkeys(map(_frozen, values)))
            if not self.parameters[name]:
                raise ValueError(f"space[{name!r}] has no values")
            if len({repr(plain(value)) for value in self.parameters[name]}) < len(self.parameters[name]):
                raise ValueError(
                    f"space[{name!r}] has values with the same name, which a stored config could not tell apart"
                )
        constraints = constraints or {}
        if not isinstance(constraints, Mapping) or not all(map(callable, constraints.values())):
            raise TypeError('constraints must map each reason to a test, as in {"why": lambda config: ...}')
        self._constraints = [
            (reason, test, len(inspect.signature(test).parameters) > 1) for reason, test in constraints.items()
        ]

    @property
    def size(self) -> int:
        """The number of combinations, valid or not."""
        return math.prod(map(len, self.parameters.values()))

    def __getitem__(self, number: int) -> Config:
        """The combination with this number. The last parameter varies fastest."""
        if not 0 <= number < self.size:
            raise IndexError(number)
        chosen = []
        for name, values in reversed(self.parameters.items()):
            number, digit = divmod(number, len(values))
            chosen.append((name, values[digit]))
        return Config(reversed(chosen))

    def number(self, config: Config) -> int:
        number = 0
        for name, values in self.parameters.items():
            number = number * len(values) + values.index(config[name])
        return number

    def __iter__(self) -> Iterator[Config]:
        return (
            Config(zip(self.parameters, values, strict=True)) for values in itertools.product(*self.parameters.values())
        )

    @staticmethod
    def plain(config: Config) -> dict[str, Any]:
        return {name: plain(value) for name, value in config.items()}

    def config(self, values: Mapping[str, Any]) -> Config:
        """The combination with these values, which may be in their JSON form."""
        if not isinstance(values, Mapping):
            raise TypeError(f"a config maps parameters to values; got {values!r}")
        for name in values:
            if name not in self.parameters:
                raise ConfigError(f"unknown parameter {name!r}; the parameters are {', '.join(self.parameters)}")
        chosen = {}
        for name, allowed in self.parameters.items():
            if name not in values:
                raise ConfigError(f"no value for {name!r}")
            value = _frozen(values[name])
            matches = [x for x in allowed if x == value] or [x for x in allowed if plain(x) == plain(value)]
            if not matches:
                raise ConfigError(f"{name} is {value!r}, and must be one of {list(allowed)}")
            chosen[name] = matches[0]
        return Config(chosen)

    def refusal(self, config: Config, /, *args: Any, **kwargs: Any) -> str | None:
        """The reason of the first constraint that this config fails on this problem, if it fails one."""
        for reason, test, takes_problem in self._constraints:
            try:
                if not (test(config, *args, **kwargs) if takes_problem else test(config)):
                    return reason
            except Exception as error:
                raise ConfigError(f"the constraint {reason!r} raised {type(error).__name__}: {error}") from error
        return None
