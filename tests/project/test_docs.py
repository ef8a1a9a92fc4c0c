"""The manual's examples run, its commands exist, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

import tvc
from tvc.cli.main import app, run

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_python_examples_run(page, smolvlm, tmp_path, monkeypatch, capsys):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tvc, "load", lambda *_: smolvlm, raising=False)
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(example, {})
        assert capsys.readouterr().out.strip()


def commands(page, kinds="sh|text"):
    blocks = re.findall(rf"```(?:{kinds})\n(.*?)```", page.read_text(), re.DOTALL)
    typed = (part.strip() for line in "".join(blocks).replace("\\\n", " ").splitlines() for part in line.split("&&"))
    return [shlex.split(line, comments=True)[1:] for line in typed if line.startswith("tvc ")]


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_commands_and_their_flags_exist(page):
    for words in commands(page):
        command, *_ = app.parse_args(words, exit_on_error=False)
        assert command.__name__.startswith(words[0])


def test_the_walk_through_runs_on_a_tiny_model(folders, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    *jobs, serving = commands(ROOT / "docs/pipeline.md", "sh")
    for words in jobs:
        assert run([word.replace("$MODEL", str(folders["qwen2_vl"])) for word in words]) == 0, words
    assert tvc.load(serving[-1]).auto.can_look


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]
