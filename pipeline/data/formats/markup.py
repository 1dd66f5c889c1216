"""Extracts the text of HTML, keeping its paragraphs, its table rows and the indentation of its code."""

import re
from typing import Any

import lxml.html

PARAGRAPHS = ["p", "div", "pre", "blockquote", "table", "ul", "ol", "dl", "section", "article", "header", "figure"]
PARAGRAPHS += ["h1", "h2", "h3", "h4", "h5", "h6"]
LINES = ("br", "li", "tr", "dt", "dd")
CELLS = ("td", "th")
NEVER_TEXT = "//head | //script | //style | //noscript | //template | //svg | //nav | //*[@hidden]"
AROUND_A_PAGE = (
    "//footer | //button | //select | //dialog"
    " | //*[self::header or self::aside][not(ancestor::main or ancestor::article)]"
    " | //*[@role='navigation' or @role='banner' or @role='contentinfo' or @role='search' or @role='dialog']"
)
_MENU = re.compile(r"(?i)menu|nav|sidebar|footer|header|breadcrumb|toolbar|share|social|related|editsection|\btoc\b")
# Noncharacters stand for breaks, and for the white space of code, while other white space is folded.
_PARAGRAPH, _LINE = "\ufdd0", "\ufdd1"
_KEPT_SPACE = str.maketrans(" \t\n", "\ufdd2\ufdd3\ufdd4")


def _parsed(html: str, unwanted: str) -> Any:
    parser = lxml.html.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True)
    # An HTML parser would take XHTML's `<title/>` for a start tag.
    closed = re.sub(r"<(title|script|style)\b[^<>]*/>", "", html)
    root = lxml.html.document_fromstring(f"{closed}<p/>".encode(), parser)
    for element in root.xpath(unwanted):
        if element is not root:
            element.drop_tree()
    return root


def _text(root: Any) -> str:
    for code in root.xpath(".//pre[not(ancestor::pre)]"):
        for line_break in code.iter("br"):
            line_break.text = "\n"
        text = code.text_content().strip("\n").rstrip().translate(_KEPT_SPACE)
        code.clear(keep_tail=True)
        code.text = text
    for element in root.iter(*PARAGRAPHS, *LINES, *CELLS):
        before = after = _PARAGRAPH if element.tag in PARAGRAPHS else _LINE
        if element.tag in CELLS:
            before = "" if element.getprevious() is None else " | "
            after = ""
        elif element.tag == "p" and element.getparent().tag in CELLS and len(element.getparent()) == 1:
            before = after = ""
        element.text = before + (element.text or "")
        element.tail = after + (element.tail or "")
    text = re.sub(r"[ \t\r\n]+", " ", root.text_content())
    gaps = re.compile(f" ?[{_PARAGRAPH}{_LINE}][ {_PARAGRAPH}{_LINE}]*")
    text = gaps.sub(lambda gap: "\n\n" if _PARAGRAPH in gap[0] else "\n", text)
    return text.strip().translate({mark: space for space, mark in _KEPT_SPACE.items()})


def document_text(html: str) -> str:
    """The text of an e-book's chapter or a Word file, all of which is content."""
    return _text(_parsed(html, NEVER_TEXT))


def _is_menu(element: Any) -> bool:
    """Whether an element is named like a menu and is mostly links. Either sign alone also fits real content."""
    if not _MENU.search(f"{element.get('class', '')} {element.get('id', '')}"):
        return False
    linked = sum(len("".join(link.text_content().split())) for link in element.iter("a"))
    return 2 * linked > len("".join(element.text_content().split()))


def page_text(html: str) -> str:
    """The text of a web page, without the navigation, header and footer around its content."""
    root = _parsed(html, f"{NEVER_TEXT} | {AROUND_A_PAGE}")
    marked = [main for main in root.xpath("//main | //*[@role='main']") if main.text_content().strip()]
    content = marked[0] if len(marked) == 1 else root
    for element in list(filter(_is_menu, content.iterdescendants("div", "ul", "ol", "span", "table", "section"))):
        element.drop_tree()
    return _text(content)
