"""Escapes and formats text for terminals, XML and Markdown."""

from __future__ import annotations

import re

MAX_HEADLINE_LENGTH = 200  # characters
NOT_XML = "[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]"


def escape_unprintable(text: str) -> str:
    """Escape the characters that XML forbids."""
    if text.isprintable():
        return text
    return re.sub(NOT_XML, lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_invisible(text: str) -> str:
    """Escape control characters, so that none reaches a terminal or breaks an encoder."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or char == "\n" else char.encode("unicode_escape").decode()
        for char in text
    )


def get_headline(message: str) -> str:
    """Return the first line of `message`, truncated for a table or a heading."""
    return message.partition("\n")[0][:MAX_HEADLINE_LENGTH]


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def escape_markdown(text: str) -> str:
    """Escape text for one cell of a Markdown table."""
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", escape_invisible(text).replace("\n", " "))
