"""Rendering of self-contained HTML pages, in which every inserted value is escaped as text."""

import base64
import hashlib
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from opl.daemon.report import formatters
from opl.daemon.runtime.text import escape_control_characters, format_count

_TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'"
_STATIC_PAGE_POLICY = "; img-src data:"
_INTERACTIVE_PAGE_POLICY = "; img-src 'self' data:; media-src 'self'; form-action 'self'"
_FILTERS = {
    "age": formatters.format_age,
    "count_of": format_count,
    "duration": formatters.format_duration,
    "percent": "{:.0%}".format,
    "session_activity": formatters.describe_session_activity,
    "session_role": formatters.describe_session_role,
    "size": formatters.format_size,
    "temperature": formatters.format_temperature,
    "thousands": "{:,}".format,
    "time_ago": formatters.format_time_ago,
}


class PageRenderer:
    """Renders the templates of this package and of `extra_template_directories`.

    With `is_interactive`, pages may load images and sounds from their own origin.
    """

    def __init__(self, *extra_template_directories: Path, is_interactive: bool = False) -> None:
        self._policy = _CONTENT_SECURITY_POLICY + (
            _INTERACTIVE_PAGE_POLICY if is_interactive else _STATIC_PAGE_POLICY
        )
        self._environment = Environment(
            loader=FileSystemLoader([_TEMPLATE_DIRECTORY, *extra_template_directories]),
            autoescape=True,
            finalize=_escape_inserted_value,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
        )
        self._environment.filters.update(_FILTERS)

    def render_page(self, template_name: str, script_name: str = "", **variables: object) -> str:
        """Render `template_name`, which extends base.html, with the file `script_name` inline.

        The page's content security policy lets it run no other script.
        """
        policy = self._policy
        script = ""
        if script_name:
            script = self._environment.get_template(script_name).render()
            digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
            policy += f"; script-src 'sha256-{digest}'; connect-src 'self'"
        template = self._environment.get_template(template_name)
        return template.render(content_security_policy=policy, script=Markup(script), **variables)


def _escape_inserted_value(value: object) -> object:
    """Escape control characters, except in the templates' own `Markup`. HTML escaping follows."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return escape_control_characters(value)
    return value
