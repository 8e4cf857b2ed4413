import base64
from html.parser import HTMLParser

import pandas as pd

from pp_bounded.experiments._page import Page

MARKUP = '"><script>1 & 2</script>'


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = {}, []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags[tag] = dict(attrs)

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_markup_in_any_text_stays_text_and_figures_are_embedded():
    page = Page(MARKUP)
    for add in (page.heading, page.paragraph, page.code):
        add(MARKUP)
    page.bullets([MARKUP])
    page.table(pd.DataFrame({MARKUP + "!": MARKUP}, pd.Index([MARKUP], name=MARKUP)), MARKUP)
    page.panels(MARKUP, height=1)
    parsed = Parsed(page.html())
    assert "script" not in parsed.tags
    assert parsed.texts.count(MARKUP) == 11
    assert MARKUP + "!" in parsed.texts
    assert parsed.tags["img"]["alt"] == MARKUP
    image = parsed.tags["img"]["src"].removeprefix("data:image/png;base64,")
    assert base64.b64decode(image).startswith(b"\x89PNG")
