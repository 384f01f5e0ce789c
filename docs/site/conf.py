"""The Sphinx configuration of the documentation site. Build it in the checkout with:

    sphinx-build --fail-on-warning --conf-dir docs/site . build/site

The source directory is the checkout, so the relative links of the README, the manual and the notebooks apply unchanged.
"""

import re
from importlib import import_module

from sphinx.application import Sphinx

NAVIGATION = """
```{toctree}
:caption: Manual
:hidden:
:glob:

docs/interface
docs/beyond
docs/api
docs/method
docs/experiments
docs/reproducing
docs/*
CHANGELOG
```

```{toctree}
:caption: Notebooks
:hidden:
:glob:

notebooks/*
```
"""

project = "stfe"
release = import_module(project).__version__
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs", "docs/*", "notebooks", "notebooks/*.ipynb"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 4
nb_execution_mode = "off"  # nbval checks the stored outputs
nb_render_markdown_format = "myst"  # CommonMark has no tables
suppress_warnings = ["mystnb.unknown_mime_type"]  # `report` outputs JSON for nbval, beside the text that is shown

default_role = "code"
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
napoleon_use_ivar = True

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
html_copy_source = False
html_extra_path = ["index.html"]


def append_navigation(app: Sphinx, document_name: str, source: list[str]) -> None:
    """Append `NAVIGATION` to the README, which other Markdown renderers must be able to show without it."""
    if document_name == root_doc:
        source[0] += NAVIGATION


def escape_operators(app: Sphinx, kind: str, name: str, member: object, options: object, lines: list[str]) -> None:
    """Escape * and | outside code spans: in a docstring they belong to formulas, and are not markup."""
    lines[:] = [re.sub(r"(`[^`]*`|\\.)|[*|]", lambda match: match[1] or "\\" + match[0], line) for line in lines]


def setup(app: Sphinx) -> None:
    """Register the event handlers."""
    app.connect("source-read", append_navigation)
    app.connect("autodoc-process-docstring", escape_operators, priority=600)  # after Napoleon
