"""The manual: its site builds with no broken link, and the options that it names exist."""

import inspect
import re
from importlib import import_module

import lightning as L
import pytest

import ltood
import ltood.methods
from ltood.cli import COMMANDS
from ltood.reporting.outputs.tracking import Tracking
from tests.support import ROOT, python

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
COMMAND_LINE = re.compile(rf"(?:\bltood |python (?=\w+\.py))({'|'.join(COMMANDS)})(?:\.py)? ([^`#\n]*)")
OPTION = re.compile(r"(?<![\w-])--([a-z][\w.-]*\w)")
OF_THE_PARSER = {"help", "help_all", "print_config", "version"}
OF_OTHER_PROGRAMS = {"build_arg"}


def test_the_site_builds_strictly_with_every_public_name_and_nothing_from_the_network(tmp_path):
    """A strict build fails on a link or an anchor that leads nowhere. The README is one of its pages."""
    status, output = python("-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path)
    assert status == 0, output
    assert (tmp_path / "repository/index.html").exists() and (tmp_path / "search/search_index.json").exists()
    for module, page in ((ltood, "ltood"), (ltood.methods, "methods")):
        headings = re.findall(r'<h2 id="([\w.]+)"', (tmp_path / f"api/{page}.html").read_text())
        assert sorted(headings) == sorted(f"{module.__name__}.{name}" for name in module.__all__)
    for page in tmp_path.rglob("*.html"):
        assert not re.findall(r'<(?:script|link|img)\b[^>]*"(?:https?:)?//[^>]*', page.read_text()), page


def parameters(*functions):
    return {name for function in functions for name in inspect.signature(function).parameters}


def options_of(command):
    """One config serves the commands that read configs, so these take the options of `train` too."""
    own = parameters(getattr(import_module(f"ltood.api.{command}"), command))
    return own | OF_THE_PARSER | (parameters(ltood.train) if "config" in own else set())


def keys_of_sections():
    methods = [kind for kind in vars(ltood.methods).values() if inspect.isclass(kind)]
    return {
        "data": parameters(ltood.LongTailData),
        "trainer": parameters(L.Trainer),
        "wandb": parameters(Tracking),
        "model": parameters(*(base.__init__ for kind in methods for base in kind.__mro__))
        | {"class_path", "init_args", "help"},
    }


def unknown_options(text):
    """Those in a command line that its command lacks, and those in prose that no command and no benchmark has."""
    scripts = "".join(file.read_text() for file in (ROOT / "benchmarks").glob("*.py"))
    of_any = OF_OTHER_PROGRAMS.union(OPTION.findall(scripts), *map(options_of, COMMANDS))
    named = [(words, options_of(command)) for command, words in COMMAND_LINE.findall(text.replace("\\\n", ""))]
    named += [(words, of_any) for words in re.findall(r"`(--[^`]*)`", text)]
    sections = keys_of_sections()
    sections["model"] |= set(re.findall(r"(\w+): \w+ = ", text))  # the arguments of a method that the page defines
    unknown = set()
    for words, known in named:
        for option in OPTION.findall(words):
            first, *rest = option.replace("-", "_").split(".")
            if first not in known or (rest and rest[0] not in sections.get(first, rest)):
                unknown.add(option)
    return unknown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_options_that_a_page_names_exist(page):
    assert unknown_options(page.read_text()) == set()


def test_the_check_notices_options_that_do_not_exist():
    text = """
    python train.py --config demo --data.tran photos \\
        --model.tau 1 --epochs 3
    Run `ltood report runs --keep 90`, with `--verbose` or `--quiet`.
    """
    assert unknown_options(text) == {"data.tran", "epochs", "keep", "quiet"}
