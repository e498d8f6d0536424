"""MkDocs hooks. They list the public names in the API reference, and bring in the files that pages link to.

A page links to a file outside docs/ by its relative path, which works where the repository is browsed. In the site,
that file becomes a page under repository/.
"""

import posixpath
import re
from importlib import import_module
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
OUTSIDE = "repository/"
RELATIVE_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")
PUBLIC_NAMES = re.compile(r"^<!-- every public name of (\S+) -->$", re.M)
DOCTEST = re.compile(r"^( *)>>> .*(?:\n *\S.*)*", re.M)


class FenceDoctests(griffe.Extension):
    """Shows a docstring's examples as code. Markdown would read `>>>` as a quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = DOCTEST.sub(r"\1```pycon\n\g<0>\n\1```", obj.docstring.value)


def in_site(path: str) -> str:
    """Return where a file of the repository lies in the site."""
    return path.removeprefix("docs/") if path.startswith("docs/") else f"{OUTSIDE}{path.removesuffix('.md')}.md"


def linked(page: str, link: str) -> str:
    """Return the file of the repository that a link on a page of the site leads to."""
    source = page.removeprefix(OUTSIDE) if page.startswith(OUTSIDE) else f"docs/{page}"
    return posixpath.normpath(posixpath.join(posixpath.dirname(source), link))


def as_markdown(path: str) -> str:
    """Return a file of the repository as a page."""
    text = (ROOT / path).read_text(encoding="utf-8")
    return text if path.endswith(".md") else f"# {path}\n\n````{Path(path).suffix[1:]}\n{text}````\n"


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add a page for each linked file outside docs/."""
    pages = list(files.documentation_pages())
    for page in pages:  # the list grows
        for path in (linked(page.src_uri, link) for link in RELATIVE_LINK.findall(page.content_string)):
            if (ROOT / path).is_file() and not files.get_file_from_path(in_site(path)):
                new = File.generated(
                    config, in_site(path), content=as_markdown(path), inclusion=InclusionLevel.NOT_IN_NAV
                )
                files.append(new)
                pages.append(new)


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Point a page's links at the site's pages, and ask mkdocstrings for the public names."""
    here = page.file.src_uri

    def relinked(link: re.Match[str]) -> str:
        path = linked(here, link[0])
        return posixpath.relpath(in_site(path), posixpath.dirname(here) or ".") if (ROOT / path).is_file() else link[0]

    def entries(marker: re.Match[str]) -> str:
        functions_first = sorted(import_module(marker[1]).__all__, key=lambda name: (name[0].isupper(), name.lower()))
        return "\n".join(f"::: {marker[1]}.{name}" for name in functions_first)

    return PUBLIC_NAMES.sub(entries, RELATIVE_LINK.sub(relinked, markdown))
