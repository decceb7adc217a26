"""What the tests of the page share."""

import pytest

MARKUP = "<b id=bold>x</b><img src=x><!--</script>"

on_both_stores = pytest.mark.parametrize("place", ["sqlite", "postgres"], indirect=True)


def row(page, name):
    return page.get_by_role("treeitem").filter(has=page.get_by_text(name, exact=True))


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)
