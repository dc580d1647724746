"""Lets a method that forwards to another share its docstring, so that `help()` is whole on both."""

import inspect
import re
from collections.abc import Callable
from typing import TypeVar

Method = TypeVar("Method", bound=Callable[..., object])


def documented_as(
    source: Callable[..., object], returns: str | None = None, **arguments: str
) -> Callable[[Method], Method]:
    """Gives a method the docstring of `source`, without its examples.

    Only the arguments that the method takes are listed. One that returns `None` is said to work in
    place.

    Args:
      returns: replaces what the docstring says of the result.
      **arguments: describe those that `source` lacks.
    """

    def decorate(method: Method) -> Method:
        signature = inspect.signature(method)
        text, sections = [], {}
        for paragraph in (inspect.getdoc(source) or "").split("\n\n"):
            title, _, body = paragraph.partition(":\n")
            if title in ("Args", "Returns", "Raises"):
                sections[title] = body
            elif not paragraph.startswith(">" * 3):
                text.append(paragraph)
        entries = dict(re.findall(r"(?m)^  (\w+): (.*(?:\n    .*)*)", sections.get("Args", "")))
        entries |= arguments
        taken = [name for name in signature.parameters if name in entries]
        sections["Args"] = "\n".join(f"  {name}: {entries[name]}" for name in taken)
        if signature.return_annotation is None:
            text.append("It works in place.")
            sections["Returns"] = ""
        elif returns is not None:
            sections["Returns"] = f"  {returns}"
        titles = [title for title in ("Args", "Returns", "Raises") if sections.get(title)]
        method.__doc__ = "\n\n".join(text + [f"{title}:\n{sections[title]}" for title in titles])
        return method

    return decorate
