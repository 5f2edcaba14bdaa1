"""A Griffe extension that gives the Python reference the estimators' run-time docstrings.

The site is otherwise built from the source, where the estimators' lists of parameters do not exist. They are generated
from the settings when the package is imported.
"""

import griffe

import dpoly


class RunTimeDocstrings(griffe.Extension):
    def on_class_instance(self, *, cls, **_):
        if cls.name in dpoly.__all__:
            cls.docstring = griffe.Docstring(getattr(dpoly, cls.name).__doc__, parent=cls)
