"""Formatting of text for terminals and logs."""


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun`, in its regular plural unless `count` is 1: "1,200 samples"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def escape_control_characters(value: object) -> str:
    """Return `str(value)` with control characters, line breaks and direction overrides escaped.

    Names and reasons come from peers and files, and a terminal must not interpret them.
    """
    text = str(value)
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    )
