import shutil

import pytest

import subflows
from subflows.testing import FakeModel
from subflows.workflows.saved import WORKFLOWS, SavedWorkflows, place_for, save_script

TRUSTED = '''"""Sorts reports."""
NAME = "Bug Triage"
open("ran", "a").write("x")
async def main(ctx): return "triaged"
'''


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    WORKFLOWS.mkdir(parents=True)
    (WORKFLOWS / "triage.py").write_text(TRUSTED)
    return tmp_path / WORKFLOWS


def run(workflow, input=None):
    return subflows.run_sync(workflow, input, model=FakeModel())


def test_listing_runs_nothing_and_a_file_is_run_once_when_first_started(folder, tmp_path):
    (folder / "helper.py").write_text("open('ran', 'a').write('h')")
    (folder / "broken.py").write_text("def (")
    saved = SavedWorkflows(folder)
    assert saved.summaries() == {"broken": "(can't be read)", "triage": "Bug Triage: Sorts reports."}
    assert not (tmp_path / "ran").exists()
    (folder / "triage.py").write_text(TRUSTED.replace('open("ran", "a").write("x")', ""))
    assert saved.find("triage") is saved.find("triage")
    with pytest.raises(subflows.UsageError, match=r"'broken' can't be loaded: SyntaxError"):
        saved.find("broken")


@pytest.mark.parametrize("name", ["triage", "TRIAGE", "bug triage", ".subflows/workflows/triage.py:main"])
def test_load_takes_an_id_or_name_in_any_case_or_a_path(folder, name):
    (folder / "triage.py").write_text(TRUSTED.replace("open", "# open"))
    assert run(subflows.load(name)) == "triaged"


def test_an_ambiguous_name_lists_its_matches(folder):
    (folder / "other.py").write_text(TRUSTED)
    with pytest.raises(subflows.UsageError, match=r"several.*'other' \(other.py\), 'triage' \(triage.py\)"):
        subflows.load("Bug triage")
    with pytest.raises(subflows.UsageError, match=r"unknown saved workflow 'nope'\. Choose from 'other', 'triage'"):
        subflows.load("nope")


def test_a_name_is_never_a_path(folder, tmp_path):
    (tmp_path / "outside.py").write_text(TRUSTED)
    for name in ["../../outside", "../../outside.py", str(tmp_path / "outside.py"), "triage.py", "triage:main"]:
        with pytest.raises(subflows.UsageError, match="unknown saved workflow"):
            SavedWorkflows(folder).find(name)
    for name in ["../x", "a/b", ".x", "_x", "", "x.py", "TRIAGE"]:
        with pytest.raises(subflows.UsageError, match=r"can't name|already saved"):
            place_for(name, folder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_saved_script_stays_a_script_when_copied_or_renamed(folder, tmp_path, encoding):
    path = place_for("echo", folder)
    save_script(path, "async def main(ctx, input):\n    return input", "Says it\nagain")
    assert SavedWorkflows(folder).summaries()["echo"] == "Says it again"
    path.write_text("# A header that a tool added.\n" + path.read_text(), encoding, newline="\r\n")
    for copy in (folder / "copy.py", tmp_path / "copy.PY", tmp_path / "copy.txt"):
        shutil.copy(path, copy)
    for target in ("echo", "copy", "copy.PY", "copy.PY:main", "copy.txt"):
        assert isinstance(subflows.load(target), subflows.Script)
    assert run(subflows.load("echo"), "hi") == "hi"
    with pytest.raises(SyntaxError):
        compile(path.read_text(encoding), "copy.py", "exec")


def test_a_saved_scripts_errors_give_the_line_of_its_file(folder):
    save_script(folder / "bad.script", "x = 1\nimport os", "")
    with pytest.raises(subflows.ScriptError, match="line 3"):
        run(subflows.load("bad"))
