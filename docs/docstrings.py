"""A Griffe extension that gives the Python reference the estimators' run-time docstrings.

The site is otherwise built from the source, where the estimators' lists of parameters do not exist. They are generated
from the settings when the package is imported.
"""

import griffe

import dpoly


class RunTimeDocstrings(griffe.Extension):
    def on_class_instance(self, *, cls, **_):
        if cls.name in dpoly.__all__:
            text, options = getattr(dpoly, cls.name).__doc__, {"warn_unknown_params": False}
            cls.docstring = griffe.Docstring(text, parent=cls, parser="numpy", parser_options=options)
