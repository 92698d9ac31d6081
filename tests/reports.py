"""Reads a report without a browser, and makes the run that the tests of the views use."""

import base64
import gzip
import html.parser
import json

import torch

from tests.models import Tower, broken, profile, raising

MARKUP_NAME = "</script><a href='x'>std::vector<int> \"名\" $x$"


def varied_run(store):
    """A run with a graph break, identical blocks, a backend that fails, and names that look like markup."""
    torch.manual_seed(0)
    tower = Tower(width=32)
    backends = {"eager": None, MARKUP_NAME: "aot_eager", "bad": raising(OSError(f"can't open {__file__}"))}
    options = {"name": MARKUP_NAME, "store": store, "trace": True, "memory": True, "items_per_step": 64}
    return profile(lambda x: tower(broken(x)), torch.randn(64, 4), backends=backends, **options)


class Report(html.parser.HTMLParser):
    """`text` is what is visible without scripts. `everything` is the file plus its decompressed documents."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.text, self.documents, self._script = [], [], "", {}, {}
        self.feed(source := path.read_text(encoding="utf-8"))
        self.everything = source + json.dumps(self.documents, ensure_ascii=False)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]
        self._script = dict(attributes)

    def handle_data(self, data):
        if self.cdata_elem is None:
            self.text += data
        elif address := self._script.get("data-address"):
            is_packed = self._script["type"] == "application/gzip"
            self.documents[address] = json.loads(
                gzip.decompress(base64.b64decode(data)) if is_packed else data
            )
