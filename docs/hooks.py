"""Gives the site the repository's layout, so that one relative link serves in both."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_SOURCES = "*.md", "docs/*.md", "docs/*.png", "examples/*.py", "notebooks/*.ipynb"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    root = Path(config.docs_dir).parent
    theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path.relative_to(root) for pattern in _SOURCES for path in sorted(root.glob(pattern))]
    place = str(root), config.site_dir, config.use_directory_urls
    return Files([*theme, *(File(path.as_posix(), *place) for path in paths)])
