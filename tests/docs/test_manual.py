"""Runs each page's `python` and `sh` blocks in order. A `console` block installs, or needs other hosts."""

import os
import re
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import pytest
from harness import cli, table

from dtrain.cli.main import dtrain

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh|toml)\n(.*?)^```", re.M | re.S)
ACTIONS = {
    "python": "exec({!r})",
    "sh": "__import__('subprocess').run(['bash', '-ec', {!r}], check=True)",
    "toml": "open('dtrain.toml', 'w').write({!r})",
}


@pytest.mark.timeout(300)
@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    for seed, name in enumerate(["train", "valid", "test"]):
        X, y = table(40_000 if name == "train" else 2000, seed)
        X.assign(id=[f"{name}{n}" for n in X.index], churn=y).to_csv(tmp_path / f"{name}.csv", index=False)
    X.assign(query=np.arange(len(X)) // 20, relevance=y).to_parquet(tmp_path / "searches.parquet")
    program = "\n".join(ACTIONS[kind].format(code) for kind, code in BLOCK.findall(page.read_text()))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment["MLFLOW_DISABLE_TELEMETRY"] = "true"
    try:
        done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True)
    finally:
        cli("cluster", "down", cwd=tmp_path)
    assert done.returncode == 0, done.stderr.decode()


def test_reference_names_every_option():
    def options(command):
        for each in command.commands.values() if isinstance(command, click.Group) else ():
            yield from options(each)
        yield from (name for option in command.params for name in option.opts if name.startswith("--"))

    assert not set(options(dtrain)) - set(re.findall(r"--[a-z-]+", (ROOT / "docs/cli.md").read_text()))


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#]+)", page.read_text())]
    assert links and not [link for page, link in links if not (page.parent / link).exists()]


def test_deployment_files_pass_their_own_tools(tmp_path):
    folder, prefix = ROOT / "cluster", Path(sys.executable).parents[1]
    for unit in folder.glob("*.service"):
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/dtrain", str(prefix)))
    for command in [
        ["shellcheck", folder / "slurm.sh"],
        ["systemd-analyze", "verify", *tmp_path.glob("*.service")],
        [prefix / "bin/kubernetes-validate", "--strict", folder / "kubernetes.yaml"],
    ]:
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
