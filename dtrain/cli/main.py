"""The `dtrain` command. Commands import their machinery only when they run, so that help is instant."""

import atexit
import gc
import signal
import sys

import click

from dtrain.cli import cluster, config, cv, datasets, fit, jobs, predict, reporting, soak, tune, wait
from dtrain.errors import DtrainError
from dtrain.version import __version__


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="dtrain")
@config.option()
def dtrain(config: str | None) -> None:
    """Train XGBoost on a Dask cluster, without leaks or hangs.

    Any option can also stand in dtrain.toml in the working directory.
    """


for command in (fit.fit, predict.predict, cv.cv, datasets.place, datasets.datasets, soak.soak, reporting.report):
    dtrain.add_command(command)
for command in (cluster.cluster, cluster.doctor, jobs.jobs, wait.wait, jobs.cancel, tune.tune):
    dtrain.add_command(command)
config.add_option(dtrain)


def main() -> None:
    # As an exception, so that a terminated run cleans up as an interrupted one does.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    # Nearly all objects come from imports and live to the end. Searching them for cycles takes 0.4 s.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        sys.exit(dtrain.main(standalone_mode=False))
    except DtrainError as error:
        click.echo(f"{type(error).__name__}: {error}", err=True)
        sys.exit(error.exit_code)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        click.echo("Interrupted.", err=True)
        sys.exit(130)
