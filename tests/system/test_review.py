"""A real node's review pages: from no data to corrected events in a browser, and who may enter."""

import asyncio
import io
import re
import ssl
from contextlib import asynccontextmanager

import aiohttp
import numpy as np
from PIL import Image
from playwright.async_api import expect

from tests.media_streams import HttpCamera
from tests.system.browser import has_horizontal_overflow, open_phone_page, requires_chromium
from tests.system.driver import (
    get_model_labels,
    run_cli,
    run_cli_json,
    start_node,
    wait_until,
    wait_until_settled,
)
from tests.trainers.camera.scenes import Scene, write_colour_model

# A label that a page must show as text.
MARKUP_LABEL = '<img src=x onerror="alert(1)">'


def get_sample_counts(node):
    return node.client.status()["data"]["labels"]


async def wait_in_thread(condition):
    return await asyncio.to_thread(wait_until, condition)


async def label_first_group(page, label):
    """Check that the group's pictures load, and type `label`."""
    group = page.locator(".group").first
    for tile in await group.locator(".sample label").all():
        response = await page.request.get(await tile.locator("img").evaluate("image => image.src"))
        pixels = np.asarray(Image.open(io.BytesIO(await response.body())))
        assert pixels.shape == (240, 320, 3)
    await group.get_by_label("New label").fill(label)
    await group.get_by_label("New label").press("Enter")
    await expect(page.locator(".toast")).to_contain_text(re.compile(f"Labelled .* as {label}"))


@requires_chromium
async def test_empty_node_learns_and_is_corrected_from_a_phone(fleet):
    scene = Scene(0)
    model_path = write_colour_model(fleet.root)
    node = fleet.add_node({"model.source": str(model_path), "data.view": "foreground"})
    node.start()
    await asyncio.to_thread(wait_until_settled, node)
    login_url = (await asyncio.to_thread(run_cli_json, node, "dashboard", "login"))["url"]
    with HttpCamera(scene.render_frame()) as camera:

        async def show_objects_until(label, condition):
            def show_object_and_check():
                camera.frame = scene.render_object(label)
                return condition()

            await wait_in_thread(show_object_and_check)

        def count_queued():
            return len(list(node.directory.queue_path.glob("*.queued")))

        async with open_phone_page() as page:
            toast = page.locator(".toast")
            await page.goto(login_url)
            await page.get_by_role("button", name="Log in").click()
            await page.get_by_role("link", name="Add a source").click()
            await page.get_by_label("Address", exact=True).fill("not an address")
            await page.get_by_role("button", name="Add the source").click()
            await expect(toast).to_contain_text("URL must be")
            await page.get_by_label("Address", exact=True).fill(f"{camera.url}/stream")
            await page.get_by_role("button", name="Add the source").click()
            await expect(toast).to_contain_text("Added camera")

            await show_objects_until("red", lambda: count_queued() >= 3)
            await expect(page.locator(".group").first).to_be_visible()  # an empty page reloads
            await page.reload()
            await label_first_group(page, "blue")
            await wait_in_thread(lambda: get_model_labels(node) == {"blue"})
            await page.get_by_role("button", name="Undo").click()
            await expect(toast).to_contain_text("Undone")
            await wait_in_thread(lambda: not get_sample_counts(node))
            assert count_queued() >= 3
            await label_first_group(page, "red")

            for label in ("red", "blue"):
                for _ in range(6):
                    content = scene.render_object(label), "jpg"
                    await asyncio.to_thread(node.client.add_sample, label, content)
            await show_objects_until("blue", lambda: node.client.list_events(label="blue"))
            await page.get_by_role("link", name="Events").click()
            await page.locator(".list a", has_text="blue").first.click()
            await page.get_by_label("New label").fill(MARKUP_LABEL)
            await page.get_by_role("button", name="Add").click()
            await expect(page.locator(".list a", has_text="corrected")).to_contain_text(
                MARKUP_LABEL
            )
            await wait_in_thread(lambda: MARKUP_LABEL in get_model_labels(node))

            await page.get_by_role("link", name="Labels").click()
            row = page.locator(".list li", has_text=MARKUP_LABEL)
            await expect(row).to_contain_text("Label 9 more to share it")
            assert not await has_horizontal_overflow(page)
            await row.click()
            await page.locator(".sample label").click()
            await page.get_by_role("button", name="Delete").click()
            await wait_in_thread(lambda: MARKUP_LABEL not in get_sample_counts(node))

            await page.get_by_role("link", name="Sources").click()
            await page.get_by_role("link", name="Draw a region").click()
            frame = page.locator("[data-draw] img")
            await expect(frame).not_to_have_js_property("naturalWidth", 0)
            bounds = await frame.bounding_box()
            await page.mouse.move(bounds["x"] + bounds["width"] / 2, bounds["y"] + 1)
            await page.mouse.down()
            await page.mouse.move(0, bounds["y"] + bounds["height"] / 2)
            await page.mouse.up()
            await page.get_by_role("button", name="Save the region").click()
            await expect(toast).to_contain_text("Saved the region")
    assert "region = [0.0, 0.0, 0.5, 0.5]" in node.directory.settings_path.read_text()


@asynccontextmanager
async def open_http_session(node, base_url):
    """Yield a client that trusts only the node's certificate."""
    context = ssl.create_default_context(cafile=node.directory.dashboard_certificate_path)
    async with aiohttp.ClientSession(
        base_url,
        connector=aiohttp.TCPConnector(ssl=context),
        cookie_jar=aiohttp.CookieJar(unsafe=True),
    ) as session:
        yield session


async def test_samples_and_changes_need_a_login_and_its_csrf_token(fleet):
    node = start_node(fleet, ["coat", "trouser"], count=12, learning_enabled=True)
    await asyncio.to_thread(wait_until_settled, node)
    shared = await asyncio.to_thread(
        run_cli_json, node, "dashboard", "share", "--host", "127.0.0.1"
    )
    sample_id = node.client.list_samples("trouser")[0]["id"]
    preview_path = f"/samples/preview?id={sample_id}"
    async with open_http_session(node, shared["urls"][0].replace("http:", "https:")) as session:

        async def request_status(path, form=None, **options):
            method = "GET" if form is None else "POST"
            async with session.request(
                method, path, data=form, allow_redirects=False, **options
            ) as response:
                return response.status

        async def submit_form(path, **fields):
            form = {"csrf_token": csrf_token, "next": "/samples", **fields}
            async with session.post(path, data=form) as response:
                assert response.status == 200, await response.text()
                return await response.text()

        async def undo_change(page_text):
            change_id = re.search(r'value="(\w+)">Undo', page_text)[1]
            await submit_form("/undo", id=change_id)
            await wait_for_counts(12, 12)

        async def wait_for_counts(coat_count, trouser_count):
            expected = {"coat": coat_count, "trouser": trouser_count}
            await wait_in_thread(lambda: get_sample_counts(node) == expected)

        password = {
            "headers": {"Authorization": aiohttp.encode_basic_auth("x", shared["password"])}
        }
        assert await request_status("/metrics", **password) == 200
        for path in ("/review", "/events", "/sources", "/samples", "/labels", preview_path):
            assert await request_status(path, **password) == 303
        deletion = {"id": sample_id, "discard": "1"}
        assert await request_status("/samples/label", deletion, **password) == 303
        assert await request_status("/login", {"code": shared["password"]}) == 403

        code = node.client.create_login_code()
        assert await request_status(f"/login?code={code}") == 200
        assert await request_status("/login", {"code": code}) == 303
        assert await request_status("/login", {"code": code}) == 403
        (cookie,) = session.cookie_jar
        assert cookie["secure"] and cookie["httponly"]
        assert [await request_status(path) for path in ("/", preview_path)] == [200, 200]
        assert await request_status(preview_path, headers={"Range": "bytes=0-1"}) == 206
        async with session.get("/samples") as response:
            csrf_token = re.search(r'"csrf_token" value="(\w+)"', await response.text())[1]
        assert await request_status("/samples/label", deletion) == 403
        deletion["csrf_token"] = csrf_token
        for headers in ({"Origin": "https://127.0.0.1:1"}, {"Sec-Fetch-Site": "same-site"}):
            assert await request_status("/samples/label", deletion, headers=headers) == 403
        assert get_sample_counts(node) == {"coat": 12, "trouser": 12}

        page_text = await submit_form("/samples/label", id=sample_id, label="coat")
        await wait_for_counts(13, 11)
        suggestion_pattern = f'mislabelled.*?value="{sample_id}">.*?name="label" value="trouser"'
        for _ in range(60):  # each request waits a second for the search
            async with session.get("/samples") as response:
                if "Still checking" not in (text := await response.text()):
                    break
        assert re.search(suggestion_pattern, text, re.DOTALL)
        await undo_change(page_text)
        page_text = await submit_form("/samples/label", id=sample_id, discard="1")
        await wait_for_counts(12, 11)
        await undo_change(page_text)

        await asyncio.to_thread(run_cli, "-n", node.directory.path, "dashboard", "logout")
        assert await request_status(preview_path) == 303
