"""The examples in the documentation pass, and every relative link resolves."""

import re

import pytest

from tests.support.doc_examples import find_examples, list_pages, run_example
from tests.support.service import ROOT

PAGES = list_pages(ROOT)
EXAMPLES = find_examples(ROOT)


@pytest.mark.parametrize("example_id", EXAMPLES)
def test_example_passes(example_id):
    run_example(EXAMPLES[example_id])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], anchor
