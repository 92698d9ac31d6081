"""Parses the manual's pages as Markdown."""

import functools
import re
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


@functools.cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def blocks(page):
    """Returns the code blocks. A block with no language, or with `text`, is a diagram or output: not code."""
    return [token for token in tokens(page) if token.type == "fence" and token.info not in ("", "text")]


def spans(page):
    return [span for token in tokens(page) for span in token.children or ()]


def links(page):
    found = (span.attrs.get("href") or span.attrs.get("src") for span in spans(page))
    return [link for link in found if link]


def anchors(page):
    """Returns the anchors that GitHub makes from the page's headings."""
    titles = (
        tokens(page)[n + 1].content for n, token in enumerate(tokens(page)) if token.type == "heading_open"
    )
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def tables(page, heading):
    """Returns the tables under a heading. Each is a list of rows of cells, without the header row."""
    found, title = [], None
    for n, token in enumerate(parsed := tokens(page)):
        if token.type == "heading_open":
            title = parsed[n + 1].content
        elif title == heading and token.type == "tbody_open":
            found.append([])
        elif title == heading and token.type == "tr_open" and parsed[n + 1].type == "td_open":
            found[-1].append([])
        elif title == heading and token.type == "td_open":
            found[-1][-1].append(parsed[n + 1].content)
    assert found, f"{page} has no table under {heading!r}"
    return found


def quoted(text):
    return re.findall(r"`([^`]+)`", text)
