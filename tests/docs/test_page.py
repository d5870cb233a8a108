"""A failed fit's page, in a real browser."""

import os
import re
import shutil
import subprocess

import pytest
from harness import table

import dtrain

HOSTILE = "<script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">$\\frac$"


def test_page_works_offline_and_keeps_text_as_text(solo, tmp_path):
    def metric(truth, predicted):
        return 0.5

    def fail(done):
        if done.index == 3:
            raise ArithmeticError(HOSTILE)

    metric.__name__ = HOSTILE
    X, y = table(2000)
    X, y = X.rename(columns={"a": HOSTILE}), y.map({0: HOSTILE, 1: "other"})
    with pytest.raises(ArithmeticError) as caught:
        solo.fit(dtrain.DaskXGBClassifier(eval_metric=metric), X, y, eval_set=[(X, y)], on_round=fail)
    caught.value.report.save_html(tmp_path / "page.html")
    # Only a page of the test's own may run a script: it asks whether the charts decode.
    images = re.findall(r"<img [^>]*>", (tmp_path / "page.html").read_text())
    probe = "<script>onload = () => document.title = [...document.images].map(i => i.naturalWidth > 0)</script>"
    (tmp_path / "images.html").write_text(probe + "".join(images))

    def shown(name):
        flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
        flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
        flags += ["--no-sandbox"] * (os.geteuid() == 0)
        command = [shutil.which("chromium"), *flags, "--dump-dom", (tmp_path / name).as_uri()]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout

    page = shown("page.html")
    assert "<title>dtrain fit: ArithmeticError</title>" in page
    assert page.index("<h1>ArithmeticError after 4 rounds") < page.index("Memory") < page.index("Learning curves")
    assert "&lt;script&gt;" in page and "<script" not in page and "://" not in page.replace("inproc://", "")
    assert "<title>true,true</title>" in shown("images.html")
