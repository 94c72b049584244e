"""Our op under one config, or a peer under one setting: whatever can be checked and timed."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rooftune.core.declaration import Call, Part, Peer
from rooftune.core.op import Op


@dataclass
class Contender:
    run: Callable[..., Any]
    prepare: Callable[..., Any] | None = None
    parts: Callable[..., Mapping[str, Part]] | None = None
    is_peer: bool = False

    @classmethod
    def of_op(cls, op: Op, call: Call, config: Mapping[str, Any] | None) -> "Contender":
        """Without a config, the op is called as users call it, look-up included."""
        if config is None and op.prepare is None:
            return cls(op.function if op.folder else op)
        chosen = op.choose(call, config).config
        prepare = op.prepare and functools.partial(op.prepare, config=chosen)
        return cls(functools.partial(op.function, config=chosen), prepare, op.parts)

    @classmethod
    def of_peer(cls, peer: Peer, setting: Mapping[str, Any]) -> "Contender":
        return cls(peer.run, peer.prepare and functools.partial(peer.prepare, config=setting), peer.parts, is_peer=True)

    def once(self, call: Call) -> Any:
        return call.to(self.run, prepared=call.to(self.prepare)) if self.prepare else call.to(self.run)

    def start(self, calls: Sequence[Call]) -> dict[str, Part]:
        """Prepare once. Returns the whole call, named "", which takes the copies in turn, and any parts."""
        extra = {}
        parts: dict[str, Part] = {}
        if self.prepare is not None:
            extra["prepared"] = calls[0].to(self.prepare)
            again = Part(functools.partial(calls[0].to, self.prepare))
            parts = dict(calls[0].to(self.parts, **extra)) if self.parts else {"prepare": again}
        turns = itertools.cycle([functools.partial(self.run, *call.args, **call.kwargs, **extra) for call in calls])
        return {"": Part(lambda: next(turns)()), **parts}
