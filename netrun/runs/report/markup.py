"""HTML and SVG as trees. Nothing is pasted into markup, so a name from a file stays text."""

from __future__ import annotations

from xml.etree.ElementTree import Element

from netrun.formats.source import printable

FONT = "Inter, 'Segoe UI', Roboto, 'Helvetica Neue', Arial, sans-serif"
INK, MUTED, RULE = "#1f2937", "#64748b", "#e2e8f0"


def tag(name: str, /, *children: Element | str | None, **attributes: str | float) -> Element:
    """Return an element. In an attribute's name `_` stands for `-`, and a last one is dropped."""
    element = Element(name)
    for key, value in attributes.items():
        text = printable(value) if isinstance(value, str) else f"{round(value, 1):g}"
        element.set(key.rstrip("_").replace("_", "-"), text)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        elif child:
            element.text = (element.text or "") + printable(child)
    return element


def svg(width: float, height: float, *children: Element | None) -> Element:
    return tag(
        "svg",
        *children,
        xmlns="http://www.w3.org/2000/svg",
        width=width,
        height=height,
        viewBox=f"0 0 {width:.0f} {height:.0f}",
        font_family=FONT,
    )


def shorten(text: str, length: int) -> str:
    """Cut out the middle, since related names tend to differ at their ends."""
    half = (length - 1) // 2
    return text if len(text) <= length else f"{text[:half]}…{text[-half:]}"
