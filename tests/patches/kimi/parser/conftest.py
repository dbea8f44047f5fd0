"""Marks every test in this directory as `quick`."""

from pathlib import Path


def pytest_itemcollected(item):
    if Path(__file__).parent in item.path.parents:
        item.add_marker("quick")
