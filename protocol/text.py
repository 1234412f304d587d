"""Formatting of lists for messages of bounded length."""

from collections.abc import Sequence


def format_list(items: Sequence[str], max_items: int = 12, separator: str = ", ") -> str:
    """Join the first `max_items` of `items` and count the rest. Return "none" for no items."""
    text = separator.join(items[:max_items])
    if len(items) > max_items:
        text += f" and {len(items) - max_items} more"
    return text or "none"
