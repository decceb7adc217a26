"""Every code block in the manual is run. Its fence's label says how."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import subflows
from subflows.testing import FakeModel

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^(`{3,})([^\n`]*)\n(.*?)^\1$", re.MULTILINE | re.DOTALL)

WITH_A_FAKE = """
import subflows.cli, subflows.models.names, subflows.testing
subflows.models.names.by_name = lambda name: subflows.testing.FakeModel()
raise SystemExit(subflows.cli.main())
"""


def blocks(label):
    return [
        pytest.param(page, found[3], id=f"{page.name}-{number}")
        for page in PAGES
        for number, found in enumerate(FENCE.finditer(page.read_text()))
        if found[2] == label
    ]


def test_every_block_has_a_label_that_is_run_or_is_only_text():
    labels = {found[2] for page in PAGES for found in FENCE.finditer(page.read_text())}
    assert labels <= {"python", "python script", "sh", "json", "text"}


@pytest.mark.parametrize(("page", "code"), blocks("python"))
def test_python(page, code, tmp_path, monkeypatch):
    if page.name != "local-model.md":
        monkeypatch.setattr("subflows.models.names.by_name", lambda name: FakeModel())
    elif not find_spec("mistralrs"):
        pytest.skip("needs subflows[local]")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "block.py").write_text(code)
    assert runpy.run_path("block.py", run_name="__main__")


@pytest.mark.parametrize(("page", "code"), blocks("python script"))
def test_script(page, code):
    assert subflows.run_sync(subflows.Script(code), model=FakeModel()) is not None


@pytest.mark.parametrize(("page", "code"), blocks("json"))
def test_json(page, code):
    assert json.loads(code)


@pytest.mark.parametrize(("page", "code"), blocks("sh"))
def test_shell(page, code, tmp_path):
    for folder in ("examples", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for line in code.splitlines():
        if line.startswith("subflows "):
            command = [sys.executable, "-c", WITH_A_FAKE, *shlex.split(line, comments=True)[1:]]
            done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, input="")
            expected = re.search(r"# exits (\d+)", line)
            assert done.returncode == (int(expected[1]) if expected else 0), done.stderr
        else:
            assert line in (ROOT / ".ci" / "run").read_text(), "nothing runs this line"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", FENCE.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []
