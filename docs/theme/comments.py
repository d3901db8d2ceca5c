"""A Griffe extension that takes the `#:` comments above an attribute as its docstring."""

import itertools
from typing import Any

import griffe


class AttributeComments(griffe.Extension):
    def on_attribute_instance(self, *, attr: griffe.Attribute, agent: griffe.Visitor, **_: Any) -> None:
        above = [line.strip() for line in agent.code.splitlines()[: attr.lineno - 1]]
        comments = list(itertools.takewhile(lambda line: line.startswith("#:"), reversed(above)))
        if comments:
            text = " ".join(line.removeprefix("#:").strip() for line in reversed(comments))
            attr.docstring = griffe.Docstring(text, parent=attr)
