"""Takes two empty nodes to correct events in Chromium at a phone's size, and counts the taps.

    python -m benchmarks.review_loop DATA_DIRECTORY CACHE_DIRECTORY [--screenshots DIRECTORY]

mediamtx, which must be on the PATH, replays a video in which a cat or a dog crosses a real scene
every four seconds. No photo recurs within 320 s, so in that time each event shows an animal that
nobody has labelled. The simulated person knows what a picture shows by finding its frame in the
video.
"""

import io
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

import av
import numpy as np
from PIL import Image, ImageDraw, ImageOps
from playwright.sync_api import Locator, Page, expect, sync_playwright

from benchmarks import harness
from benchmarks.cameras import extract_archive
from opl.lab.daemons import DaemonProcess
from opl.lab.videos import write_video
from tests.media_streams import RtspCamera

BREEDS = {"cat": "siamese", "dog": "beagle"}
EMPTY_LABEL = "empty"
FRAME_SIZE = (640, 480)
ANIMAL_SIDE_PIXELS = 190
CROSSING_FRAME_COUNT = 12  # at five frames a second
PAUSE_FRAME_COUNT = 8
VISIT_SECONDS = (CROSSING_FRAME_COUNT + PAUSE_FRAME_COUNT) / 5
THUMBNAIL_SIZE = (64, 48)
WATCH_SECONDS = 30  # after adding the source, before the first label
ACTION_SECONDS = 2  # that a person takes for a tap
MIN_REVIEWED_PAGE_COUNT = 2
JUDGED_EVENT_COUNT = 10  # on each node
CORRECTION_COUNT = 3
TIMEOUT_SECONDS = 300
PHONE_OPTIONS = {
    "viewport": {"width": 390, "height": 844},
    "device_scale_factor": 2,
    "is_mobile": True,
    "has_touch": True,
    "ignore_https_errors": True,
}
PAGE_PATHS = ("review", "events", "sources", "samples", "labels")


class ReplayedVideo:
    """The video's file, and what each of its frames shows."""

    def __init__(self, data_directory: Path, cache_directory: Path) -> None:
        self.path = cache_directory / "crossings.mp4"
        truth_path = cache_directory / "crossings.npz"
        if not truth_path.exists():
            labels, thumbnails = [], []

            def iter_pixels() -> Iterator[np.ndarray]:
                for label, frame in iter_crossing_frames(data_directory):
                    labels.append(label)
                    thumbnails.append(np.asarray(frame.resize(THUMBNAIL_SIZE, Image.BOX)))
                    yield np.asarray(frame)

            write_video(self.path, iter_pixels(), key_frame_interval=5)
            np.savez(truth_path, labels=labels, thumbnails=thumbnails)
        with np.load(truth_path) as arrays:
            self._labels, self._thumbnails = arrays["labels"], arrays["thumbnails"].astype(np.int16)

    def identify_picture(self, content: bytes) -> str:
        thumbnail = np.asarray(Image.open(io.BytesIO(content)).resize(THUMBNAIL_SIZE, Image.BOX))
        return str(self._labels[np.abs(self._thumbnails - thumbnail).sum(axis=(1, 2, 3)).argmin()])


def iter_crossing_frames(data_directory: Path) -> Iterator[tuple[str, Image.Image]]:
    with av.open(data_directory / "pets09_s2l1.mp4") as video:
        frames = [f.to_ndarray(format="rgb24") for f in islice(video.decode(video=0), 0, None, 37)]
    background = Image.fromarray(np.median(frames, axis=0).astype(np.uint8)).resize(FRAME_SIZE)
    size = (ANIMAL_SIDE_PIXELS, ANIMAL_SIDE_PIXELS)
    mask = Image.new("L", size)
    ImageDraw.Draw(mask).ellipse((0, 0, *size), 255)
    rng = np.random.default_rng(0)
    with harness.create_temporary_directory() as root:
        extract_archive(data_directory / "oxford_pets.tar", root)
        photos = [(label, p) for label, b in BREEDS.items() for p in sorted(root.glob(f"*/{b}/*"))]
        for index in rng.permutation(len(photos)):
            label, path = photos[index]
            animal = ImageOps.fit(Image.open(path).convert("RGB"), size)
            limits = np.subtract(FRAME_SIZE, size)
            start, stop = (0, rng.integers(limits[1])), (limits[0], rng.integers(limits[1]))
            for x, y in np.linspace(start, stop, CROSSING_FRAME_COUNT)[:: rng.choice([-1, 1])]:
                frame = background.copy()
                frame.paste(animal, (int(x), int(y)), mask)
                yield label, frame
            yield from [(EMPTY_LABEL, background)] * PAUSE_FRAME_COUNT


class ShownGroup(NamedTuple):
    element: Locator
    label: str  # of most of its tiles
    wrong_tiles: list[Locator]
    suggestion: str | None


class SimulatedPerson:
    """Uses only what the pages show. Opening a link and focusing a field each count as a tap."""

    def __init__(self, page: Page, video: ReplayedVideo, screenshot_directory: Path | None) -> None:
        self.page = page
        self.tap_count = 0
        self._video = video
        self._labels_by_url: dict[str, str] = {}
        self._screenshot_directory = screenshot_directory

    def tap_element(self, element: Locator) -> None:
        self.tap_count += 1
        time.sleep(ACTION_SECONDS)
        element.tap()

    def type_text(self, field: Locator, text: str) -> None:
        self.tap_element(field)
        field.press_sequentially(text)

    def submit_form(self, button: Locator) -> None:
        self.page.evaluate("document.querySelector('main').id = 'stale'")
        self.tap_element(button)
        expect(self.page.locator("#stale")).to_have_count(0)

    def log_in(self, node: DaemonProcess) -> None:
        self.tap_count += 1
        self.page.goto(harness.run_cli_json("-n", node.directory.path, "dashboard", "login")["url"])
        self.submit_form(self.page.get_by_role("button", name="Log in"))

    def add_source(self, url: str) -> None:
        self.tap_element(self.page.get_by_role("link", name="Add a source"))
        self.type_text(self.page.get_by_label("Address", exact=True), url)
        self.submit_form(self.page.get_by_role("button", name="Add the source"))

    def identify_image(self, image: Locator) -> str:
        url = image.evaluate("image => image.src")
        if url not in self._labels_by_url:
            content = self.page.request.get(f"{url}&view=full").body()
            self._labels_by_url[url] = self._video.identify_picture(content)
        return self._labels_by_url[url]

    def read_groups(self) -> list[ShownGroup]:
        groups = []
        for element in self.page.locator(".group").all():
            tiles = element.locator(".sample label").all()
            labels = [self.identify_image(tile.locator("img")) for tile in tiles]
            ((label, _),) = Counter(labels).most_common(1)
            wrong_tiles = [tile for tile, x in zip(tiles, labels, strict=True) if x != label]
            guesses = element.locator("[name$=suggestion]").evaluate_all("e => e.map(i => i.value)")
            groups.append(ShownGroup(element, label, wrong_tiles, next(iter(guesses), None)))
        return groups

    def label_group(self, group: ShownGroup) -> None:
        for tile in group.wrong_tiles:
            self.tap_element(tile)
        self.choose_label(group.element, group.label)

    def name_first_group(self, label: str) -> None:
        while not (groups := [group for group in self.read_groups() if group.label == label]):
            self.submit_form(self.page.get_by_role("link", name="Regroup"))
        self.label_group(min(groups, key=lambda group: len(group.wrong_tiles)))

    def review_page(self) -> None:
        """Correct the wrong guesses, and confirm the others together."""
        while True:
            groups = [group for group in self.read_groups() if group.suggestion]
            wrong_groups = [group for group in groups if group.suggestion != group.label]
            if wrong_groups or len(groups) == 1:
                self.label_group((wrong_groups or groups)[0])
            if len(groups) <= 1 or not wrong_groups:
                break
        if len(groups) > 1:
            for tile in (tile for group in groups for tile in group.wrong_tiles):
                self.tap_element(tile)
            self.submit_form(self.page.get_by_role("button", name="Confirm these"))
        elif not groups:
            self.submit_form(self.page.get_by_role("link", name="Regroup"))

    def choose_label(self, form: Locator, label: str) -> None:
        button = form.locator(f"button[name$=label][value={label}]")
        if not button.count():
            self.type_text(form.get_by_label("New label"), label)
            button = form.get_by_role("button", name="Add")
        self.submit_form(button)

    def take_screenshots(self, state: str, paths: tuple[str, ...] = PAGE_PATHS) -> None:
        """Use another tab, so that the person's own page stays as it is."""
        if self._screenshot_directory:
            base_url = self.page.evaluate("location.origin")
            with self.page.context.new_page() as page:
                for path in paths:
                    page.goto(f"{base_url}/{path}")
                    page.wait_for_timeout(1000)
                    name = path.partition("?")[0].replace("/", "-")
                    page.screenshot(path=self._screenshot_directory / f"{state}-{name}.png")


@contextmanager
def open_phone_page() -> Iterator[Page]:
    expect.set_options(timeout=1000 * TIMEOUT_SECONDS)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        context = browser.new_context(**PHONE_OPTIONS)
        context.set_default_timeout(1000 * TIMEOUT_SECONDS)
        yield context.new_page()


def judge_events(node: DaemonProcess, video: ReplayedVideo, start_time: float) -> list[bool]:
    """Return whether each event that began after `start_time` has its snapshot's true label."""
    events = [event for event in node.client.list_events() if event["start"] > start_time]
    return [
        video.identify_picture(node.client.read_snapshot(event["id"])) == event["label"]
        for event in reversed(events)
        if event["snapshot"]
    ]


def wait_for_video(camera: RtspCamera, seconds: float) -> None:
    end_seconds = camera.sent_seconds + seconds
    harness.measure_time_until(
        lambda: camera.sent_seconds >= end_seconds, poll_interval_seconds=0.5
    )


def get_model_labels(node: DaemonProcess) -> set[str]:
    model = node.client.status()["model"]
    return set(model["labels"] if model else ())


def wait_until_learned(node: DaemonProcess) -> float:
    def has_learned() -> bool:
        return harness.is_settled(node) and get_model_labels(node) >= set(BREEDS)

    return harness.measure_time_until(has_learned, TIMEOUT_SECONDS, poll_interval_seconds=0.3)


def measure_correction(person: SimulatedPerson, node: DaemonProcess, index: int) -> float:
    """Give an event a new label, and return the seconds from the tap until the node predicts it."""
    page, label = person.page, f"visitor{index}"
    page.goto(f"{node.client.status()['dashboard']}events")
    page.locator(".list a[href]").nth(index).tap()
    snapshot = node.client.read_snapshot(int(page.locator("[name=id]").first.input_value()))
    page.get_by_label("New label").fill(label)
    node.client.predict((snapshot, "jpg"))
    start_time = time.monotonic()
    page.get_by_role("button", name="Add").tap()
    harness.measure_time_until(lambda: label in get_model_labels(node), TIMEOUT_SECONDS)
    predicted_label = node.client.predict((snapshot, "jpg"))["label"]
    seconds = time.monotonic() - start_time
    print(f"correction {index}: {seconds:.2f} s, then predicted as {predicted_label}", flush=True)
    person.submit_form(page.get_by_role("button", name="Undo"))
    harness.measure_time_until(lambda: label not in get_model_labels(node), TIMEOUT_SECONDS)
    return seconds


def run_scenario(
    person: SimulatedPerson, nodes: list[DaemonProcess], camera: RtspCamera, video: ReplayedVideo
) -> None:
    start_time = time.monotonic()
    for node in reversed(nodes):
        person.log_in(node)
        if node is nodes[-1]:
            person.take_screenshots("empty")
        person.add_source(camera.url)
    expect(person.page.locator(".group").first).to_be_visible()
    wait_for_video(camera, WATCH_SECONDS)
    person.submit_form(person.page.locator("#news a"))
    person.take_screenshots("first", ("review",))
    for label in BREEDS:
        person.name_first_group(label)
    wait_until_learned(nodes[0])
    person.submit_form(person.page.get_by_role("link", name="Regroup"))
    person.take_screenshots("used", ("review",))
    for page_count in count(1):
        person.review_page()
        seconds = wait_until_learned(nodes[0])
        data = nodes[0].client.status()["data"]
        print(f"{person.tap_count} taps: {data['labels']}", flush=True)
        if page_count >= MIN_REVIEWED_PAGE_COUNT and data["shared"].keys() >= BREEDS.keys():
            break
    seconds += wait_until_learned(nodes[1])
    print(f"both nodes had learned the last labels {seconds:.1f} s after the last tap", flush=True)
    learned_time, learned_seconds = time.time(), camera.sent_seconds
    harness.measure_time_until(
        lambda: all(any(judge_events(n, video, learned_time)) for n in nodes), TIMEOUT_SECONDS, 2
    )
    print(f"correct events on both: {person.tap_count} taps, {time.monotonic() - start_time:.0f} s")
    wait_for_video(camera, JUDGED_EVENT_COUNT * VISIT_SECONDS)
    for node in nodes:
        outcomes = judge_events(node, video, learned_time)
        print(
            f"{node.directory.path.name}: {sum(outcomes)} of {len(outcomes)} events are correct,"
            f" in {(camera.sent_seconds - learned_seconds) / VISIT_SECONDS:.0f} crossings"
        )
    person.take_screenshots("used", (*PAGE_PATHS[1:], "sources/region?name=camera"))
    delays = [measure_correction(person, nodes[0], index) for index in range(CORRECTION_COUNT)]
    print(f"a correction is served in {median(delays):.2f} s (median), at most {max(delays):.2f}")


def main() -> None:
    parser = harness.create_argument_parser(__doc__, with_cache=True)
    parser.add_argument("--screenshots", type=Path, metavar="DIRECTORY")
    parser.add_argument("--speed", type=float, default=1, help="of the replay, for a slow machine")
    arguments = parser.parse_args()
    video = ReplayedVideo(arguments.data, arguments.cache)
    with harness.create_fleet() as daemons, open_phone_page() as page:
        daemons.mode = "private"
        for name in ("garden", "porch"):
            daemons.add_node({"name": name, "dashboard.port": 0, "engine.threads": 1})
        harness.run_until_settled(daemons)
        with RtspCamera(daemons.root, video.path, speed=arguments.speed) as camera:
            person = SimulatedPerson(page, video, arguments.screenshots)
            run_scenario(person, list(daemons), camera, video)


if __name__ == "__main__":
    main()
