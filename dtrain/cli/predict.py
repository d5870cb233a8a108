"""dtrain predict"""

from typing import Any

import click

from dtrain.cli import options as shared


@click.command()
@click.argument("model")
@click.argument("data", nargs=-1, required=True)
@click.option("-o", "--output", default="-", metavar="FILE", help="A .csv, .tsv or .parquet file. By default, stdout.")
@click.option("--keep", multiple=True, metavar="COL", help="Copy a column to the output. Repeatable.")
@click.option("--explain", is_flag=True, help="Add each feature's SHAP value, and the bias.")
@shared.reading
@shared.cluster
@shared.quiet
def predict(**options: Any) -> None:
    """Score files with a model. That happens here or, if a scheduler is named, on its workers.

    The output has a row for each row of data: prediction, and then proba_<class> for a classifier.
    """
    from contextlib import ExitStack

    from dtrain.cli.score_files import score_files
    from dtrain.core.model import Model
    from dtrain.report.terminal import Terminal

    terminal = Terminal(quiet=options["quiet"])
    model, files = Model.load(options["model"]), shared.files(options, options["data"])
    with ExitStack() as stack:
        stack.callback(terminal.close)
        here = not any(shared.where(options)) and options["device"] != "cuda"
        cluster = None if here else stack.enter_context(shared.trainer(options)).cluster
        rows = score_files(cluster, model, files, options["output"], options["keep"], options["explain"], terminal)
    if options["output"] != "-":
        terminal.say(f"Wrote {rows:,} predictions to {options['output']}.")
