"""Builds HTML and XML as a tree, so that text from a report can only ever be text."""

from collections.abc import Iterable
from typing import TypeAlias
from xml.etree.ElementTree import Element

from rankproof.text import printable

Content: TypeAlias = "Element | str | Iterable[Content] | None"


def tag(spec: str, /, *content: Content, **attributes: str | int | None) -> Element:
    """`tag("td.number.wrong", "3", aria_label="three")`. Content and attributes that are None are left out."""
    name, *classes = spec.split(".")
    element = Element(name)
    if classes := [each for each in classes if each]:
        element.set("class", " ".join(classes))
    for key, value in attributes.items():
        if value is not None:
            element.set(key.replace("_", "-"), printable(str(value)))
    _append(element, content)
    return element


def _append(parent: Element, content: Content) -> None:
    if isinstance(content, Element):
        parent.append(content)
    elif isinstance(content, str):
        if len(parent):
            parent[-1].tail = (parent[-1].tail or "") + printable(content)
        else:
            parent.text = (parent.text or "") + printable(content)
    elif content is not None:
        for each in content:
            _append(parent, each)
