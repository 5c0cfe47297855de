"""Builds HTML and XML as a tree, so that text from a report can only ever be text."""

from collections.abc import Iterable
from typing import TypeAlias
from xml.etree.ElementTree import Element

from rankproof.text import printable

Content: TypeAlias = "Element | str | Iterable[Content] | None"


class Multiline(str):
    """Text whose line breaks are meant, such as a script. In any other text they are spelled out."""


def tag(spec: str, /, *content: Content, **attributes: str | float | None) -> Element:
    """Build an element: `tag("td.number.wrong", "3", aria_label="three")`.

    Content and attributes that are None are left out, and so are empty class names.
    """
    name, *classes = spec.split(".")
    element = Element(name)
    if classes := list(filter(None, classes)):
        element.set("class", " ".join(classes))
    for key, value in attributes.items():
        if value is not None:
            element.set(key.replace("_", "-"), _safe(value))
    _append(element, content)
    return element


def _append(parent: Element, content: Content) -> None:
    if isinstance(content, Element):
        parent.append(content)
    elif isinstance(content, str):
        if len(parent):
            parent[-1].tail = (parent[-1].tail or "") + _safe(content)
        else:
            parent.text = (parent.text or "") + _safe(content)
    elif content is not None:
        for item in content:
            _append(parent, item)


def _safe(value: str | float) -> str:
    if isinstance(value, Multiline):
        return "\n".join(map(printable, value.split("\n")))
    return printable(str(value))
