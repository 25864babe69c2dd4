"""Every link, anchor and repository path that the docs name exists."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
CODE_BLOCK = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!https?://)([^)#]*)#?([^)]*)\)")
PATH = re.compile(r"(?<![\w/.-])(?:configs|deploy|docs|fleet|jobs|tests)/[\w/.-]*\w")
NEW_FILE = re.compile(r"^# (\S+) \(new\)$", re.MULTILINE)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    """GitHub makes them from the headings in this way."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def exists(target, anchor):
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_links_lead_somewhere(page):
    links = LINK.findall(prose(page))
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links]
    assert [target for target in targets if not exists(*target)] == []


@each_page
def test_paths_exist(page):
    """An example may create a file, which it then marks as new on its first line."""
    text = page.read_text()
    paths = set(PATH.findall(text)) - set(NEW_FILE.findall(text))
    assert sorted(path for path in paths if not (ROOT / path).exists()) == []


def test_the_pages_that_code_and_configs_name_exist():
    patterns = "fleet/**/*.py", "jobs/*.py", "configs/*.yaml", "deploy/*.yaml"
    named = [
        (file, ROOT / path, anchor)
        for pattern in patterns
        for file in ROOT.glob(pattern)
        for path, anchor in re.findall(r"(docs/[\w-]+\.md)#?([\w-]*)", file.read_text())
    ]
    assert named
    assert [(file, page) for file, page, anchor in named if not exists(page, anchor)] == []


def test_the_readme_lists_every_page():
    linked = {ROOT / path for path, _ in LINK.findall(prose(ROOT / "README.md"))}
    assert set(PAGES) - linked == {ROOT / "README.md"}
