"""Sphinx's settings. ``build.py`` runs it."""

import qformula

project = "qformula"
release = qformula.__version__
copyright = "the qformula developers"

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = [".*"]
myst_heading_anchors = 3
default_role = "code"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
napoleon_use_rtype = False

html_theme = "furo"
html_show_sourcelink = html_copy_source = False
