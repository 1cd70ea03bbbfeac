"""Links in the manual, and pointers to it in the code, lead somewhere; and its recipes can be planned."""

import itertools
import re
import shlex
import subprocess

import pytest
from support.commands import ROOT, in_process
from support.models import SEVEN_B, write_model

CODE_BLOCK = re.compile(r"^ *```.*?^ *```", re.M | re.S)
LINK = re.compile(r"\]\((?!https?:|mailto:)([^)\s]+)\)")
PAGE_IN_CODE = re.compile(r"(?<![\w/])docs/[\w-]+\.md(?:#[\w-]+)?")


@pytest.fixture(scope="module")
def files():
    listing = subprocess.run(["git", "ls-files"], cwd=ROOT, capture_output=True, text=True)
    if listing.returncode:
        pytest.skip("not a git checkout")
    # What a release wrote never changes, and logs and signatures quote other projects' docs.
    ignored = ("tests/release/", "tests/diagnosis/", "launcher/diagnosis/signatures/")
    paths = [ROOT / name for name in listing.stdout.splitlines() if not name.startswith(ignored)]
    return [path for path in paths if path.is_file()]


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def exists(link, folder, own_page=None):
    name, _, anchor = link.partition("#")
    target = folder / name if name else own_page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_relative_link_has_its_target(files):
    links = [(page, link) for page in files if page.suffix == ".md" for link in LINK.findall(prose(page))]
    assert links
    assert [f"{page}: {link}" for page, link in links if not exists(link, page.parent, page)] == []


def test_every_page_that_the_code_names_exists(files):
    named = [
        (file, link) for file in files for link in PAGE_IN_CODE.findall(file.read_text(errors="replace"))
    ]
    assert named
    assert [f"{file}: {link}" for file, link in named if not exists(link, ROOT)] == []


def test_the_readme_links_to_every_page():
    linked = {link.partition("#")[0] for link in LINK.findall(prose(ROOT / "README.md"))}
    assert {f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md")} - linked == set()


def recipes():
    """The words after `serve` in each recipe that starts with a Hub id."""
    lines = re.findall(r"^serve (\S+/.*)", (ROOT / "docs/recipes.md").read_text(), re.M)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize("words", recipes(), ids=" ".join)
def test_plan_takes_the_flags_of_every_recipe(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "key.txt").write_text("a-key")
    flags = itertools.dropwhile(lambda word: not word.startswith("--"), words)
    model = write_model(tmp_path / "model", **{**SEVEN_B, "max_position_embeddings": 32768})
    plan = in_process("plan", model, *flags, "--profile", "h100:2")
    if "--offline" in words:  # A profile is a fresh machine.
        assert plan["error"]["cause"] == "engine-not-installed"
    else:
        assert plan["ok"], plan["error"]
