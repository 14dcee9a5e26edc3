"""Run the manual's examples as they are written."""

import re
from pathlib import Path
from typing import NamedTuple

from support.mounts import REPOSITORY

PAGES = sorted(path.name for pattern in ("README.md", "docs/*.md") for path in REPOSITORY.glob(pattern))
FENCE = re.compile(r"(?:^ *<!-- run by (\S+) -->\n+)?^( *)```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    text: str
    runner: str  # the file that a `<!-- run by FILE -->` before it names, or ""

    @property
    def commands(self):
        """What it gives a shell to do: all of an sh block, and the `$ ` lines of a console block."""
        if self.language == "console":
            return "".join(re.findall(r"^\$ ((?:.*\\\n)*.*\n)", self.text, re.MULTILINE))
        return self.text if self.language == "sh" else ""


def page_path(name):
    return REPOSITORY / name if name == "README.md" else REPOSITORY / "docs" / name


def page(name):
    return page_path(name).read_text()


def blocks(name):
    return [
        Block(language, re.sub(f"(?m)^{indent}", "", text), runner)
        for runner, indent, language, text in FENCE.findall(page(name))
    ]


def code_blocks(name, language):
    return [block.text for block in blocks(name) if block.language == language]


def commands_for(name, runner):
    """The blocks of a page that are left to this file, as scripts."""
    return [block.commands for block in blocks(name) if REPOSITORY / block.runner == Path(runner).resolve()]


def python_definitions(name):
    """Runs a page's Python blocks in order, and returns the names they define."""
    names = {}
    for block in code_blocks(name, "python"):
        exec(compile(block, f"docs/{name}", "exec"), names)
    return names
