"""The `rooftune` command. Exit status: 0 fine, 1 a wrong result or a regression, 2 bad usage."""

import signal
import sys

import typer

from rooftune.cli import babelstream, info, measuring, reporting, tracking, tuning
from rooftune.core.loading import UsageError
from rooftune.core.space import ConfigError
from rooftune.core.store import StoreError

app = typer.Typer(
    help="GPU kernels that tune themselves, and the tools that prove it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    measuring.bench,
    measuring.check,
    tuning.tune,
    tuning.explain,
    tracking.compare,
    tracking.history,
    tracking.bisect,
    reporting.report,
    babelstream.babelstream,
    info.info,
):
    app.command()(command)
app.add_typer(tuning.configs, name="configs")


def main(arguments: list[str] | None = None) -> None:
    # A cancelled job must still end its workers and remove its temporary folders.
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        app(arguments, prog_name="rooftune")
    except (UsageError, ConfigError, StoreError) as error:
        typer.echo(f"rooftune: {error}", err=True)
        raise SystemExit(2) from None
    finally:
        signal.signal(signal.SIGTERM, before)
