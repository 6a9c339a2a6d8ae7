"""The reference has a row for each setting, flag and route, and no link leads nowhere. tests/gateway checks metrics."""

import argparse
import re

import pytest

from bulkhead.cli import build_parser
from bulkhead.config.settings import Settings
from bulkhead.gateway.app import create_app
from support.pages import ROOT, row_names

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def commands():
    (subparsers,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    return subparsers.choices


def test_every_setting():
    assert Settings.model_fields.keys() - row_names("configuration.md") == set()


def test_every_command_and_flag_and_no_other():
    rows = row_names("commands.md")
    assert {row.split()[1] for row in rows if row.startswith("bulkhead ")} == commands().keys()
    flags = {flag for command in commands().values() for flag in command._option_string_actions} - {"-h", "--help"}
    documented = {row.split()[0] for row in rows if row.startswith("--")}
    assert {flag.replace("--no-", "--") for flag in flags} == {flag.replace("--no-", "--") for flag in documented}


def test_every_argument_has_help():
    assert [action.dest for command in commands().values() for action in command._actions if not action.help] == []


def test_every_route_and_no_other():
    app = create_app([], None, None)
    routes = [f"{method} {route.path}" for route in app.routes for method in route.methods - {"HEAD"}]
    served = {re.sub(r"\{.*\}", "X", route) for route in routes}
    rows = (row for row in row_names("gateway.md", "## Routes") if " /" in row)
    assert served == {re.sub(r"\b(ID|NAME)\b", "X", row) for row in rows}


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose_of(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in links_of(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors_of(target), f"{target}#{anchor}"


def test_every_page_is_within_two_links_of_the_readme():
    near = {target for target, _ in links_of(ROOT / "README.md") if target in PAGES}
    assert set(PAGES) - near - {target for page in near for target, _ in links_of(page)} <= {ROOT / "README.md"}


def test_the_architecture_names_files_and_code_that_exist():
    names = re.findall(r"`([\w/.]+)`", prose_of(ROOT / "docs" / "architecture.md"))
    backend, render = ROOT / "backend" / "bulkhead", ROOT / "render" / "bulkhead_render"
    paths = [name for name in names if "/" in name and not name.endswith(("bulkhead/", "bulkhead_render/"))]
    places = (render / path.removeprefix("render/") if path.startswith("render/") else backend / path for path in paths)
    assert [place for place in places if not place.exists()] == []
    source = "".join(file.read_text() for folder in (backend, render) for file in folder.rglob("*.py"))
    methods = [name.split(".") for name in names if re.fullmatch(r"[A-Z]\w+\.\w+", name)]
    assert [pair for pair in methods if f"class {pair[0]}" not in source or f"def {pair[1]}(" not in source] == []
