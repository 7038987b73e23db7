"""What a browser would make of a report."""

import re
from html.parser import HTMLParser

from joulefl.lab.report import write_report


class Page(HTMLParser):
    """The tags, links and text of a folder's report, which is written anew."""

    def __init__(self, folder):
        super().__init__()
        self.tags, self.links, self._parts = set(), [], []
        self.html = write_report(folder).read_text(encoding="utf-8")
        self.feed(self.html)
        self.text = re.sub(r"\s+", " ", " ".join(self._parts))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self._parts.append(data)

    def lacks(self, *phrases):
        return [phrase for phrase in phrases if phrase not in self.text]
