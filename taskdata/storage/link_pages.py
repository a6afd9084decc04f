"""A web server's page of links to what is in a folder."""

from __future__ import annotations

import re
from html.parser import HTMLParser
from urllib.parse import unquote, urljoin, urlsplit

# Servers close all of these, so one that is open shows that the page broke off.
_CLOSED = ("html", "pre", "ul", "ol", "table", "a")


class LinkPage(HTMLParser):
    def __init__(self, text: str, folder: str) -> None:
        super().__init__()
        #: Of the files and folders directly in `folder`. A folder's ends with a slash.
        self.names: set[str] = set()
        self._folder, self._open = folder, dict.fromkeys(_CLOSED, 0)
        self.has_its_end = bool(re.search(r"(?i)</html\s*>", text[-4096:]))
        self.feed(text.replace("<![", "<!"))  # The parser fails on such a section of unknown kind.
        ends_in_a_tag = text.rfind("<") > text.rfind(">")
        self.looks_cut_off = not text or ends_in_a_tag or max(self._open.values()) > 0

    def handle_starttag(self, tag: str, attributes: list[tuple[str, str | None]]) -> None:
        if tag in self._open:
            self._open[tag] += 1
        if tag != "a":
            return
        try:
            link = urlsplit(urljoin(self._folder, dict(attributes).get("href") or ""))
        except ValueError:
            return
        own = urlsplit(self._folder)
        name = unquote(link.path).removeprefix(unquote(own.path))
        if link.netloc == own.netloc and name and "/" not in name[:-1] + name[0]:
            self.names.add(name)

    def handle_endtag(self, tag: str) -> None:
        if tag in self._open:
            self._open[tag] -= 1
