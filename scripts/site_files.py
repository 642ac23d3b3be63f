"""Hooks for MkDocs. Pages keep their repository paths, so the same links work in both."""

from pathlib import Path
from typing import Any

import griffe
from mkdocs.structure.files import File, Files

import napari_covid_severity as package

ROOT = Path(__file__).parents[1]
PAGE_PATTERNS = "*.md", "docs/**/*.*", "src/**/README.md"


def on_files(files: Files, config: Any) -> Files:
    """Replace the pages in `files` by those that `PAGE_PATTERNS` matches."""
    theme_files = [file for file in files if file.src_dir != config.docs_dir]
    paths = (
        path.relative_to(ROOT).as_posix()
        for pattern in PAGE_PATTERNS
        for path in ROOT.glob(pattern)
    )
    return Files([*theme_files, *(File(path, str(ROOT), config.site_dir, False) for path in paths)])


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Append each public name's defining module to the API page, since the names load lazily."""
    if page.file.name != "api":
        return markdown
    names = (f"::: {getattr(package, name).__module__}.{name}" for name in vars(package)["__all__"])
    return "\n\n".join([markdown, *names])


class ExamplesAsCode(griffe.Extension):
    """Fence a docstring's doctest, which extends to its end, as a code block."""

    def on_instance(self, *, obj: Any, **_: Any) -> None:
        if obj.docstring and ">>>" in obj.docstring.value:
            obj.docstring.value = obj.docstring.value.replace(">>>", "```\n>>>", 1) + "\n```"
