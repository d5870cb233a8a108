"""python -m benchmarks [SUITE...] [--only TEXT] [--repeats N]"""

import logging
import platform
import warnings
from importlib import import_module, metadata

import click
import psutil

from benchmarks import measure

SUITES = ("real", "speed", "command", "memory", "wide", "scale", "estimate", "endurance", "soak")


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(SUITES))
@click.option("--only", default="", help="Run the cases whose names match this regular expression.")
@click.option("--repeats", default=3, show_default=True, help="Timed runs of each engine, after one to warm up.")
def main(suites: tuple[str, ...], only: str, repeats: int) -> None:
    """Run dtrain beside its peers. By default: real, speed, command and memory."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    releases = ", ".join(f"{name} {metadata.version(name)}" for name in ("xgboost", "distributed", "lightgbm"))
    memory = psutil.virtual_memory().total / 2**30
    print(f"{psutil.cpu_count()} cores, {memory:.0f} GiB; Python {platform.python_version()}, {releases}")
    for suite in suites or SUITES[:4]:
        print(f"\n## {suite}\n", flush=True)
        import_module(f"benchmarks.{suite}").run(measure.Bench(only, repeats))


main()
