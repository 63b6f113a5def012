"""Sphinx's settings, for `make docs`. The whole checkout is the source, so that the manual's links
to the changelog and the examples are the same on the site as in the repository."""

from sphinx.application import Sphinx

import mpicluster
from mpicluster.request.keyword_help import KEYWORDS

project = "mpicluster"
author = "The mpicluster developers"
release = mpicluster.__version__

root_doc = "docs/index"
include_patterns = ["docs/**.md", "examples/*/README.md", "CHANGELOG.md", "CONTRIBUTING.md"]
exclude_patterns = [".*", "build"]

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
highlight_language = "none"
smartquotes = False  # it would make a dash of --mem

default_role = "code"
add_module_names = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True

html_theme = "furo"
html_show_copyright = False
html_extra_path = ["index.html"]


def _shorten_keywords(
    app: Sphinx, what: str, name: str, member: object, options: object, lines: list[str]
) -> None:
    """Every constructor's docstring lists the keywords, which the page has once, as a table."""
    heading = KEYWORDS.splitlines()[0]
    if what == "method" and heading in lines:
        lines[lines.index(heading) :] = ["It also takes the `keywords <#keywords>`__.", ""]


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-docstring", _shorten_keywords, priority=0)
