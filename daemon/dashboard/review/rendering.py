"""The responses that all of the interactive pages are made of."""

from pathlib import Path

from aiohttp import web

from opl.daemon.report.page_renderer import PageRenderer

_renderer = PageRenderer(Path(__file__).with_name("templates"), is_interactive=True)


def render_html_response(template_name: str, /, **variables: object) -> web.Response:
    """Blocks, to read and render the template."""
    page = _renderer.render_page(template_name, script_name="review.js", **variables)
    return web.Response(text=page, content_type="text/html")


def create_redirect(location: str) -> web.Response:
    return web.Response(status=web.HTTPSeeOther.status_code, headers={"Location": location})
