"""The op: one declaration that the checker, the benchmark and the tuner all work from."""

import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Real
from pathlib import Path
from random import Random
from typing import Any, Literal, NamedTuple

from rooftune.core import arrays, lookup, store, toolchain
from rooftune.core.cache import Cache, clear_cache
from rooftune.core.declaration import Call, Cost, Part, Peer
from rooftune.core.digest import captured_values, source_digest
from rooftune.core.gpu import gpu_of
from rooftune.core.keys import default_key, exact_key, exact_signature
from rooftune.core.space import Config, ConfigError, Space
from rooftune.core.workspace import capture_id

Cases = Mapping[str, Callable[[], Any]]

on_missing_entry: ContextVar[Callable[["Op", Call], None] | None] = ContextVar("on_missing_entry", default=None)
"""Called when a problem has no tuned entry, and may store one. `tuning()` sets it."""

registry: dict[str, "Op"] = {}
"""The built-in ops."""


@contextmanager
def without_tuning() -> Iterator[None]:
    """Inside `tuning()`, let these calls tune nothing. Their plans are dropped, so that the real call asks."""
    tuning, token = on_missing_entry.get(), on_missing_entry.set(None)
    try:
        yield
    finally:
        on_missing_entry.reset(token)
        if tuning:
            clear_cache()


class Choice(NamedTuple):
    """A config, and where it came from."""

    config: Config
    source: str


class Op:
    """A function with a config space, a reference and what else it takes to judge it. See docs/ops.md."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        space: Mapping[str, Iterable[Any]],
        reference: Callable[..., Any],
        name: str | None = None,
        default: Mapping[str, Any] | Callable[..., Mapping[str, Any]] | None = None,
        constraints: Mapping[str, Callable[..., Any]] | None = None,
        problem: Callable[..., Any] | None = None,
        key: Callable[..., Any] = default_key,
        cost: Callable[..., Cost | tuple[float, float]] | None = None,
        tolerance: float | Callable[..., float] | None = None,
        mutates: Iterable[str] = (),
        peers: Mapping[str, Callable[..., Any] | Peer] | None = None,
        cases: Cases | None = None,
        checks: Cases | None = None,
        sized: Callable[[str], Callable[[], Any]] | None = None,
        drawn: Callable[[Random], str] | None = None,
        prepare: Callable[..., Any] | None = None,
        parts: Callable[..., Mapping[str, Part]] | None = None,
        clock: Literal["device", "wall"] = "device",
        folder: Path | None = None,
    ) -> None:
        """`folder` marks a built-in op: its source is that folder, and its function looks up its own config."""
        functools.update_wrapper(self, function)
        self.function = function
        self.name = name or function.__name__
        self.space = Space(space, constraints)
        self.reference, self.default, self.problem, self.key = reference, default, problem, key
        self.cost, self.tolerance, self.sized, self.drawn = cost, tolerance, sized, drawn
        self.prepare, self.parts, self.clock, self.folder = prepare, parts, clock, folder
        for label, given in (("peers", peers), ("cases", cases), ("checks", checks)):
            if not isinstance(given, Mapping | None):
                raise TypeError(f'{label} must map names to functions, as in {label}={{"a name": function}}')
        for label, rule in (("key", key), ("cost", cost), ("reference", reference), ("prepare", prepare)):
            if not callable(rule) and (rule is not None or label in ("key", "reference")):
                raise TypeError(f"{label} must be a function of the op's arguments; got {rule!r}")
        self.mutates = (mutates,) if isinstance(mutates, str) else tuple(mutates)
        self.peers = {label: peer if isinstance(peer, Peer) else Peer(peer) for label, peer in (peers or {}).items()}
        self.cases, self.checks = dict(cases or {}), dict(checks or {})
        self._captured = captured_values(function)
        self.signature = inspect.signature(function)
        self._chosen: Cache[Any, Config] = Cache(1024)
        self._check_declaration()
        if folder:
            registry[self.name] = self
        elif self.name in registry:
            raise ValueError(f"{self.name} is the name of a built-in op; give this one another with name=")

    def _check_declaration(self) -> None:
        parameters = self.signature.parameters
        if "config" not in parameters:
            raise TypeError(f"{self.name} must take a keyword argument named config")
        if next(iter(parameters)) == "self":
            raise TypeError(f"{self.name} is a method; declare a plain function as the op, and call it from the method")
        for name in self.mutates:
            if name not in parameters:
                raise TypeError(f"mutates names {name!r}, which is not a parameter of {self.name}")
        for label, case in (self.cases | self.checks).items():
            if not callable(case):
                raise TypeError(f"case {label!r} of {self.name} must be a function that returns the arguments")
        if not (callable(self.tolerance) or isinstance(self.tolerance, Real | None)):
            raise TypeError(f"tolerance is one number, the relative l2 error, or a function; got {self.tolerance!r}")
        if self.clock not in ("device", "wall"):
            raise ValueError(f'clock is "device" or "wall"; got {self.clock!r}')
        if isinstance(self.default, Mapping):
            self.space.config({**self.space[0], **self.default})

    def __repr__(self) -> str:
        return f"<rooftune op {self.name}>"

    def __call__(self, *args: Any, config: Mapping[str, Any] | None = None, **kwargs: Any) -> Any:
        signature = exact_signature(args, kwargs) if config is None else None
        chosen = self._chosen.get(signature)
        if chosen is None:
            chosen = self.choose(Call(*args, **kwargs), config).config
            if signature is not None:
                self._chosen.put(signature, chosen)
        if self.prepare is not None:
            kwargs["prepared"] = self.prepare(*args, config=chosen, **kwargs)
        return self.function(*args, config=chosen, **kwargs)

    def describe(self, call: Call) -> Call:
        """What `key`, `default`, `constraints`, `cost` and `tolerance` are called with."""
        return Call(call.to(self.problem)) if self.problem else call

    def refusal(self, config: Config, described: Call) -> str | None:
        """Why this config cannot run this problem, if it cannot."""
        return self.space.refusal(config, *described.args, **described.kwargs)

    def default_config(self, described: Call) -> Config:
        """What the default rule picks. Without a rule, the first valid config."""
        if self.default is None:
            for config in itertools.islice(self.space, 100_000):
                if self.refusal(config, described) is None:
                    return config
            reason = self.refusal(self.space[0], described)
            remedy = "widen its space" if self.space.size <= 100_000 else "give it a default="
            raise ConfigError(f"{self.name} found no valid config for this problem ({reason}); {remedy}")
        values = self.default if isinstance(self.default, Mapping) else described.to(self.default)
        return self.validate({**self.space[0], **values}, described)

    def validate(self, values: Mapping[str, Any], described: Call) -> Config:
        """The config with these values, the default's filling any gaps, or a `ConfigError` with the reason."""
        try:
            if isinstance(values, Mapping) and self.space.parameters.keys() - values.keys():
                values = {**self._completion(values, described), **values}
            config = self.space.config(values)
        except ConfigError as error:
            raise ConfigError(f"{self.name}: {error}") from None
        if reason := self.refusal(config, described):
            raise ConfigError(f"{self.name}: config {config} is not valid for this problem: {reason}")
        return config

    def _completion(self, values: Mapping[str, Any], described: Call) -> Mapping[str, Any]:
        """A rule that takes `given=` chooses the missing values to suit the given ones."""
        if not callable(self.default) or "given" not in inspect.signature(self.default).parameters:
            return self.default_config(described)
        checked = self.space.config({**self.space[0], **values})
        return described.to(self.default, given={name: checked[name] for name in values})

    @functools.cached_property
    def digest(self) -> str:
        """Changes when the op's source does, or what its results are judged by."""
        if self.folder:
            return source_digest(self.folder)
        code = [value for values in self.space.parameters.values() for value in values]
        return source_digest(self.function, self.prepare, code, self._captured, self.reference, self.tolerance)

    def entry(self, call: Call, config: Mapping[str, Any], key: Callable[..., Any] | None = None) -> store.Entry:
        """The entry that would hold this config for this call, on this card and toolchain."""
        gpu = gpu_of(arrays.device_of(call))
        described = self.describe(call)
        if self.key is default_key and self.problem is None:  # f(x), f(x=x) and f(x, n=3) may be the same call
            bound = self.signature.bind_partial(*call.args, **call.kwargs)
            bound.apply_defaults()
            described = Call(*(value for name, value in bound.arguments.items() if name not in ("config", "prepared")))
        problem = str(described.to(key or self.key))
        return store.Entry(self.name, problem, gpu.name if gpu else "CPU", dict(config), toolchain.VERSION)

    @property
    def shipped_files(self) -> list[Path]:
        return [self.folder / "tables.json"] if self.folder else []

    def choose(self, call: Call, config: Mapping[str, Any] | None = None) -> Choice:
        """A call's config: the one given, else the user's entry, the shipped one or the default rule's."""
        described = self.describe(call)
        if config is not None:
            return Choice(self.validate(config, described), "given")
        wanted, gpu = self.entry(call, {}), gpu_of(arrays.device_of(call))
        choice = self._first_valid(lookup.own_entries(wanted, lambda: self.digest), described)
        tune = on_missing_entry.get()
        if not choice and tune and not lookup.frozen_file() and not (gpu and capture_id(gpu.index)):
            tune(self, call)
            choice = self._first_valid(lookup.own_entries(wanted, lambda: self.digest), described)
        if not choice and self.key is default_key:
            lookup.warn_if_unrounded(self.entry(call, {}, exact_key), wanted)
        for path in self.shipped_files:
            choice = choice or self._first_valid(lookup.shipped_entries(path, wanted, gpu), described)
        return choice or Choice(self.default_config(described), "default rule")

    def _first_valid(self, entries: Iterable[lookup.Found], described: Call) -> Choice | None:
        for entry, path, source in entries:
            try:
                config = self.space.config(entry.config)
            except ConfigError as error:
                problem = f"{path}: the config for {self.name} {entry.problem} is not valid: {error}"
                if path == lookup.frozen_file():
                    raise ConfigError(problem) from None
                warnings.warn(problem, stacklevel=2)
                continue
            # A bucket holds many problems, and its winner need not be valid for each.
            if reason := self.refusal(config, described):
                if path == lookup.frozen_file():
                    warnings.warn(
                        f"{path}: the config for {self.name} {entry.problem} cannot run this call: {reason}",
                        stacklevel=2,
                    )
                continue
            return Choice(config, source)
        return None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (_builtin, (self.name,)) if self.folder else super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        """A tuning worker gets the op without its caches, peers and cases."""
        return vars(self) | {
            "_chosen": None,
            "peers": {},
            "cases": {},
            "checks": {},
            "sized": None,
            "digest": self.digest,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _chosen=Cache(1024))


def _builtin(name: str) -> Op:
    return registry[name]


def op(**declaration: Any) -> Callable[[Callable[..., Any]], Op]:
    """Declare a function as an op. Only `space` and `reference` are required; `Op` lists the rest."""
    return lambda function: Op(function, **declaration)


def own_config(target: Any, config: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """The config given, else the one that a plan was made with."""
    return getattr(target, "wanted_config", None) if config is None else config


def resolve(target: Any, call: Call) -> tuple[Op, Call]:
    """The op and its arguments behind a call to an op, a built-in function, a plan or a registered name."""
    if isinstance(target, Op):
        return target, call
    if hasattr(target, "as_op_call"):
        return call.to(target.as_op_call)
    for candidate in registry.values():
        if target is candidate.function or (isinstance(target, str) and target == candidate.name):
            return candidate, call
    raise TypeError(f"{target!r} is not an op: pass a rooftune function, or one declared with @rooftune.op")
