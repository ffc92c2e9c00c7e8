"""The manual's drawing is true, the messages that it quotes exist, and its links lead somewhere."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_drawn_shuffle_is_the_real_one(tmp_path):
    page = (ROOT / "docs/order.md").read_text()
    code, output, drawing = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:3]
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == output

    letters, numbers = (line.strip(" |").split("|") for line in re.findall(r"^ +\| [A-Z\d].*", drawing, re.M))
    windows = [list(map(int, window.split())) for window in numbers]
    for blocks, rows in zip(letters, windows, strict=True):
        assert sorted(blocks.split()) == sorted("ABCDEFGHI"[row // 3] for row in rows)
    for rank, line in enumerate(output.splitlines()):
        served = list(map(int, re.findall(r"\d+", line.partition(":")[2])))
        assert served == [*windows[2 * rank], *windows[2 * rank + 1], windows[-1][rank]]


def test_troubleshooting_quotes_real_warnings():
    modules = [*ROOT.glob("client/batchwire/**/*.py"), *ROOT.glob("server/batchwire_server/**/*.py")]
    nodes = (node for module in modules for node in ast.walk(ast.parse(module.read_text())))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    page = (ROOT / "docs/troubleshooting.md").read_text()
    tables = "".join(re.findall(r"^\| it says .*?\n\n", page, re.DOTALL | re.MULTILINE))
    quotes = [quote for row in tables.splitlines() if row for quote in row.split("|")[1].split("`")[1::2]]
    assert quotes and [quote for quote in quotes if quote not in texts] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_the_readme_lists_every_page(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
    assert page == PAGES[0] or f"({page.relative_to(ROOT)})" in PAGES[0].read_text()
