"""Run the manual's examples as they are written."""

import re

from support.mounts import REPOSITORY


def page(name):
    return (REPOSITORY / "docs" / name).read_text()


def code_blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page(name), re.MULTILINE | re.DOTALL)


def python_definitions(name):
    """Runs a page's Python blocks in order, and returns the names they define."""
    names = {}
    for block in code_blocks(name, "python"):
        exec(compile(block, f"docs/{name}", "exec"), names)
    return names
