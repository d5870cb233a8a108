from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import run_kernel
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[2] / "notebooks"


@pytest.mark.timeout(900)
@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs_quietly_and_plots(path):
    done = NotebookClient(nbformat.read(path, 4), resources={"metadata": {"path": FOLDER}}).execute()
    outputs = [output for cell in done.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert not [output for output in outputs if output.output_type == "stream"]


def test_fit_shows_progress_and_the_interrupt_button_stops_it(rig):
    setup = f"import dtrain, numpy; X = numpy.random.rand(60_000, 3); t = dtrain.Trainer(scheduler_file='{rig.file}')"
    fit = "t.fit(dtrain.DaskXGBRegressor(n_estimators={}), X, X[:, 0], eval_set=[(X, X[:, 0])])"
    shown = []

    def watch(message):
        shown.append(message["content"].get("data", {}).get("text/html", ""))
        if sum("rmse" in html for html in shown) == 1 and "rmse" in shown[-1]:
            kernel.parent.interrupt_kernel()

    with run_kernel() as kernel:
        kernel.execute_interactive(setup)
        reply = kernel.execute_interactive(fit.format(10**6), output_hook=watch, timeout=60)
        assert reply["content"]["ename"] == "KeyboardInterrupt"
        assert any("of 1000000" in html and "RSS: client" in html for html in shown)
        rig.assert_clean()
        reply = kernel.execute_interactive(fit.format(2), output_hook=id)
        assert reply["content"]["status"] == "ok", reply["content"]["evalue"]
