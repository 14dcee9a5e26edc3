"""Every command in the manual is run. docs/contributing.md has the rules for a page."""

import re

import pytest

from docs.samples import make_samples
from support.docs import PAGES, blocks, page, page_path
from support.mounts import REPOSITORY
from support.sandbox import needs_root, run_in_sandbox

NOT_COMMANDS = {"text", "json", "python", "c", "mermaid"}


def own_script(name):
    return "".join(block.commands for block in blocks(name) if not block.runner)


def why_nothing_runs(name, block):
    if block.language in NOT_COMMANDS:
        return None
    if not block.commands:
        return f"a block fenced as '{block.language}' is not run; make it sh, or text if it is no command"
    if not block.runner:
        return None
    runner = (REPOSITORY / block.runner).read_text()
    programs = re.findall(r"^(?:\w+=\S* +|sudo +)*([^\s#]+)", block.commands.replace("\\\n", ""), re.MULTILINE)
    absent = [program for program in programs if program not in runner]
    return f"{block.runner} neither reads {name} nor calls {absent}" if absent and f'"{name}"' not in runner else None


@needs_root
@pytest.mark.parametrize("name", [name for name in PAGES if own_script(name)])
def test_commands_succeed(name, tmp_path):
    make_samples(tmp_path, own_script(name))
    run_in_sandbox(own_script(name), tmp_path)


@pytest.mark.parametrize("name", PAGES)
def test_no_block_is_left_unrun(name):
    assert len(re.findall(r"(?m)^ *```", page(name))) == 2 * len(blocks(name)), "a fence was not understood"
    assert not [reason for block in blocks(name) if (reason := why_nothing_runs(name, block))]


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page(name))
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page_path(name).parent / (file or name)
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page():
    assert {"README.md", *re.findall(r"\(docs/(\w+\.md)\)", page("README.md"))} == set(PAGES)


def test_the_table_of_formats_has_every_family(ckptfs, tmp_path):
    families = ckptfs.refuses(tmp_path, "is not known", family="none").rpartition(":")[2].split()
    first_column = "".join(re.findall(r"(?m)^\|([^|]*)", page("formats.md").split("\n## ")[1]))
    assert set(re.findall(r"`([\w-]+)`", first_column)) == {*families, "transformers"}  # which is never detected


@needs_root
def test_commands_print_what_is_shown(tmp_path):
    sessions = [block for block in blocks("commands.md") if block.language == "console"]
    make_samples(tmp_path, own_script("commands.md"))
    for session in sessions:
        shown = session.text.split("\n", 1)[1]
        assert re.fullmatch(re.escape(shown).replace(r"\.\.\.", ".*"), run_in_sandbox(session.commands, tmp_path), re.S)
