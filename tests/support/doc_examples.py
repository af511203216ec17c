"""Finds and runs the Python examples in the documentation that define tests."""

import re
import sys
import types

import pytest

TEST_FUNCTION = re.compile(r"def (test_\w+)")


def list_pages(project_directory):
    return [project_directory / "README.md", *sorted((project_directory / "docs").glob("*.md"))]


def find_examples(project_directory):
    """Return the code of each example, by an id made of its page, its index in the page and its first test."""
    return {
        f"{page.stem}-{index}-{first_test[1]}": code
        for page in list_pages(project_directory)
        for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
        if (first_test := TEST_FUNCTION.search(code))
    }


def run_example(code):
    """Execute `code` as the module `example`, then call each test that it defines."""
    module = types.ModuleType("example")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(sys.modules, "example", module)
        exec(code, vars(module))
        for name in TEST_FUNCTION.findall(code):
            getattr(module, name)()
