"""The manual's programs run, its links resolve, and its reference has every public name."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import shardpipe as sp

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
README = ROOT / "README.md"
PAGES = [README, *sorted(DOCS.rglob("*.md"))]
REFERENCE = [*sorted((DOCS / "reference").glob("*.md")), DOCS / "extending.md"]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def name(page):
    return str(page.relative_to(ROOT))


def prose(page):
    return BLOCK.sub("", page.read_text())


def links(page):
    """The file and the anchor of each relative link."""
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def program(page):
    """The page's Python blocks, each on its own lines, so that errors point into the page."""
    text, code = page.read_text(), ""
    for block in BLOCK.finditer(text):
        if block[1] == "python":
            code += "\n" * (text.count("\n", 0, block.start(2)) - code.count("\n")) + block[2]
    return code


# A checkpoint warns that an example has no process group.
@pytest.mark.filterwarnings("ignore:::torch.distributed.checkpoint")
@pytest.mark.parametrize("page", [page for page in PAGES if program(page)], ids=name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "import transformers" in program(page):  # its Trainer sets Accelerate's state for good
        subprocess.run([sys.executable, "-c", program(page)], check=True)
    else:
        exec(compile(program(page), str(page), "exec"), {"__name__": "example"})


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), path


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {path for path, _ in links(README)}


def test_the_reference_has_every_public_name():
    code = " ".join(span for page in REFERENCE for span in re.findall("`([^`]+)`", prose(page)))
    code += " ".join(map(program, REFERENCE))
    # Examples and other tests add methods with `functional`.
    methods = [key for key, own in vars(sp.Pipe).items() if not hasattr(own, "added")]
    public = {key for key in [*sp.__all__, *sp.index.__all__, *methods] if key[0] != "_"}
    assert public - set(re.findall(r"\w+", code)) == set()
