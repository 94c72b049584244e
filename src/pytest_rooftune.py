"""A pytest plugin with the fixture `require_speed`. It imports rooftune, and so PyTorch, only when a test uses it."""

from collections.abc import Callable
from typing import Any

import pytest

_PROPERTY = "rooftune"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--rooftune-gpu", action="store_true", help="fail require_speed where it would skip for lack of a GPU"
    )


@pytest.fixture
def require_speed(request: pytest.FixtureRequest) -> Callable[..., Any]:
    """`require_speed(op, *args, at_least=1.0, peer=None, case=None, **kwargs)` checks a call and times it.

    The test fails if the result is wrong, if the peer cannot be timed, or if the whole interval of the speed-up lies
    below `at_least`. The peer is the fastest, unless one is named. `case` names a declared case, in place of arguments.
    """

    def require(op: Any, /, *args: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        from rooftune.track.floor import NoGpuError, held_to_floor

        try:
            result, met, summary = held_to_floor(op, *args, **options)
        except NoGpuError as error:
            stop = pytest.fail if request.config.getoption("--rooftune-gpu") else pytest.skip
            raise stop.Exception(str(error)) from None
        request.node.user_properties.append((_PROPERTY, summary))
        if not met:
            pytest.fail(f"{summary}\n\n{result!r}")
        return result

    return require


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = (x for group in terminalreporter.stats.values() for x in group if getattr(x, "when", "") == "call")
    lines = [value for report in reports for name, value in report.user_properties if name == _PROPERTY]
    if lines:
        terminalreporter.section("speed")
        terminalreporter.line("\n".join(lines))
