"""The manual's links lead somewhere, and its commands are ones that the command line takes."""

import re
import shlex

import pytest
from helpers import ROOT

from benchmarks.dry_run import dry_run_parser
from speedrun.cli import speedrun_parser

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("records/not_the_benchmark/*_methods/*.md")]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_commands_to_copy_are_understood():
    lines = [line for page in PAGES for line in re.findall(r"^\./run\.sh([^\[\n>&]*)$", page.read_text(), re.MULTILINE)]
    commands = [shlex.split(line, comments=True) for line in lines if "…" not in line]
    assert len(commands) > 25
    for words in (words for words in commands if words[:1] not in (["test"], ["bench"], ["gpu-report"])):
        if words[:1] == ["dry-run"]:
            assert dry_run_parser().parse_args(words[1:])
            continue
        assert speedrun_parser().parse_args(words if words and words[0][0] != "-" else ["train", *words]).function
