"""A Griffe extension that renders the "Example:" sections of docstrings as code."""

import griffe


class ExampleSections(griffe.Extension):
    """Griffe's parser recognises only the plural heading."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
