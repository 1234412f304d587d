"""The requests that log a browser in and out."""

import asyncio
from http import HTTPStatus

from aiohttp import hdrs, web

from opl.daemon.dashboard.login import LOGIN_SECONDS, BrowserLogin, LoginRegistry, read_form
from opl.daemon.dashboard.review.rendering import create_redirect, render_html_response

_FIRST_PAGE_PATH = "/review"
_MAX_SHOWN_CODE_LENGTH = 40


async def handle_login_request(
    request: web.BaseRequest, logins: LoginRegistry, login: BrowserLogin | None, cookie_name: str
) -> web.Response:
    """Only a POST uses up a code, since a chat program or a QR scanner may fetch the link."""
    if request.method != hdrs.METH_POST:
        if login:
            return create_redirect(_FIRST_PAGE_PATH)
        return await _render_login_page(request.query.get("code", "")[:_MAX_SHOWN_CODE_LENGTH])
    form = await read_form(request)
    if request.path == "/logout":
        if login:
            login.validate_form(form)
            await logins.revoke_login(login)
        response = create_redirect("/login")
        response.del_cookie(cookie_name)
        return response
    if (login := await logins.redeem_code(form.get("code", ""))) is None:
        response = await _render_login_page("", is_rejected=True)
        response.set_status(HTTPStatus.FORBIDDEN)
        return response
    response = create_redirect(_FIRST_PAGE_PATH)
    response.set_cookie(
        cookie_name,
        login.token,
        max_age=LOGIN_SECONDS,
        secure=request.secure,
        httponly=True,
        samesite="Lax",
    )
    return response


async def _render_login_page(code: str, is_rejected: bool = False) -> web.Response:
    return await asyncio.to_thread(
        render_html_response, "login.html", code=code, is_rejected=is_rejected
    )
