"""Sphinx configuration. From the repository root: sphinx-build -W -c docs . build/html

The source directory is the repository root, so that the relative links in the Markdown files
resolve in the built pages just as they do in the repository.
"""

import inspect
import re
from pathlib import Path

import fastopt

project = "fastopt"
release = fastopt.__version__
extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc", "sphinx.ext.autosummary"]

root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
exclude_patterns = ["docs/_templates"]
templates_path = [str(Path(__file__).parent / "_templates")]
myst_heading_anchors = 3
smartquotes = False  # the quotes in a parameter's type are Python syntax

default_role = "py:obj"
autodoc_inherit_docstrings = False
autodoc_typehints = "none"  # the docstrings give the types
autosummary_ignore_module_all = False
# Differs from fastopt.torch.RMSprop only in case, which some file systems ignore.
autosummary_filename_map = {"fastopt.torch.RMSProp": "fastopt.torch.RMSProp-alias"}
numpydoc_show_class_members = False

html_theme = "furo"
html_show_copyright = False


def append_toctree(app, docname, source):
    """Generate the navigation from the README's table of pages, so that there is only one list."""
    if docname == root_doc:
        pages = re.findall(r"^\| \[(.+?)\]\((.+?)\.(?:md|rst)\)", source[0], re.MULTILINE)
        entries = "".join(f"{title} <{path}>\n" for title, path in pages)
        source[0] += f"\n```{{toctree}}\n:hidden:\n\n{entries}```\n"


def format_class_signature(app, kind, name, target, options, signature, return_annotation):
    """Show what `help()` shows. autodoc would use an inherited __new__ instead of __init__."""
    if kind != "class":
        return None
    parameters = inspect.signature(target).parameters.values()
    unannotated = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return str(inspect.Signature(unannotated)), None


def skip_third_party_member(app, kind, name, member, is_skipped, options):
    """Leave inherited methods to their own library, whose cross-references do not resolve here."""
    module = getattr(member, "__module__", None) or ""
    return True if module.startswith(("sklearn.", "torch.")) else None


def setup(app):
    app.connect("autodoc-skip-member", skip_third_party_member)
    app.connect("autodoc-process-signature", format_class_signature, priority=900)
    app.connect("source-read", append_toctree)
