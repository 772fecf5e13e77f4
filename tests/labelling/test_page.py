"""The page, in headless Chromium. HAAR_CHROMIUM names the browser, if it is not on the PATH."""

import os
import re
import shutil
from pathlib import Path

import pytest
from label_server import TIMEOUT, make_box, wait_until
from PIL import Image

import haarcli
from haarcli.datasets import read_labels

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
pytestmark = pytest.mark.xdist_group("browser")

BROWSER_NAMES = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("HAAR_CHROMIUM") or next(filter(None, map(shutil.which, BROWSER_NAMES)), None)
    if not path:
        (pytest.fail if os.environ.get("HAAR_REQUIRE_BROWSER") else pytest.skip)("install Chromium")
    expect.set_options(timeout=30_000)
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def open_page(browser):
    """Fails the test on a script error, a violation of the content policy, or a request to another host."""
    context, errors, urls = browser.new_context(viewport={"width": 1366, "height": 768}), [], []
    context.on("weberror", lambda error: errors.append(error.error))
    context.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
    context.on("request", lambda request: urls.append(request.url))

    def open_tab(server, index=0):
        page = context.new_page()
        page.goto(f"{server.url}#{index}")
        expect(page.locator("#image-name")).not_to_be_empty()
        return page

    yield open_tab
    context.close()
    assert errors == []
    assert [url for url in urls if not url.startswith("http://127.0.0.1:")] == []


def move_pointer(page, x, y):
    """Move to a point in the image's pixels."""
    picture = page.locator("#picture")
    bounds = picture.bounding_box()
    scale = bounds["width"] / picture.evaluate("picture => picture.naturalWidth")
    page.mouse.move(bounds["x"] + x * scale, bounds["y"] + y * scale)


def drag_pointer(page, start, end):
    move_pointer(page, *start)
    page.mouse.down()
    move_pointer(page, *end)
    page.mouse.up()


def click_point(page, x, y, button="left"):
    move_pointer(page, x, y)
    page.mouse.down(button=button)
    page.mouse.up(button=button)


def draw_box(page, box):
    x, y, w, h = box[:4]
    count = page.locator(".shape.object").count()
    drag_pointer(page, (x, y), (x + w, y + h))
    expect(page.locator(".shape.object")).to_have_count(count + 1)


def wait_for_boxes(server, expected):
    """Wait until the first image has the `expected` rows of x, y, width, height and angle."""

    def read_rows():
        boxes = server.request_json("images/0")["boxes"]
        return [[box[key] for key in (*"xywh", "angle")] for box in boxes]

    wait_until(lambda: read_rows() == [pytest.approx(row, abs=1) for row in expected])


def test_unlabelled_images_become_saved_model_through_restart(start_server, open_page, true_labels):
    server = start_server()
    page = open_page(server)
    expect(page.locator("#train")).to_be_disabled()
    page.get_by_role("button", name="Rename").click()
    page.get_by_label("Class name").fill("ring")
    page.keyboard.press("Enter")
    expect(page.locator("#class-list .name")).to_have_text(["ring"])
    for box in true_labels[0].boxes:
        draw_box(page, box)
    page.keyboard.press("c")
    expect(page.locator("#image-name")).not_to_have_text("0.png")
    index = int(page.locator("#image-name").inner_text()[0])
    expect(page.locator(".shape.suggestion").first).to_be_visible(timeout=1000 * TIMEOUT)

    for count, (x, y, w, h, _) in enumerate(true_labels[index].boxes, 1):  # a click accepts a suggestion
        page.get_by_label("Sensitivity").fill("4")
        move_pointer(page, x + w / 2, y + h / 2)
        expect(page.locator(".suggestion.hovered")).to_have_count(1, timeout=1000 * TIMEOUT)
        click_point(page, x + w / 2, y + h / 2)
        expect(page.locator(".shape.object")).to_have_count(count)
    page.keyboard.press("c")
    expect(page.locator("#progress-text")).to_have_text("2 of 6 done")
    expect(page.locator("#recall")).to_have_text(re.compile(r"\d+%"))

    server.kill_process()
    expect(page.locator("#connection-error")).to_contain_text("haar label has stopped")
    page = open_page(start_server(), index)
    expect(page.locator(".shape.object text")).to_have_text(["ring", "ring"])
    expect(page.locator("#image-state")).to_have_text("Complete")
    page.get_by_role("button", name="Train and save").click()
    expect(page.locator("#report-title")).to_have_text("Saved labels.model.json", timeout=1000 * TIMEOUT)
    expect(page.locator("#report-text")).to_be_visible()
    unseen = [image for number, image in enumerate(true_labels) if number not in (0, index)]
    assert haarcli.evaluate(unseen, "labels.model.json", match="iou").summary()["hits"] >= 7  # of 8


def test_suggestions_are_rejected_adjusted_and_accepted(start_server, open_page, demo_path):
    face = Image.open(demo_path).crop((124, 14, 324, 214))
    sheet = Image.new("RGB", (600, 200))
    for left in (0, 200, 400):
        sheet.paste(face, (left, 0))
    sheet.save("faces.png")
    server = start_server("faces.png", "-m", "face")
    page = open_page(server)
    suggestions, objects = page.locator(".shape.suggestion"), page.locator(".shape.object")
    expect(suggestions).to_have_count(3, timeout=1000 * TIMEOUT)
    click_point(page, 100, 100, "right")
    expect(suggestions).to_have_count(2)
    assert read_labels("labels.json")[0].rejected[0, 0] < 100
    page.keyboard.press("a")
    expect(objects).to_have_count(2)
    page.keyboard.press("Control+z")
    expect(objects).to_have_count(0)
    page.keyboard.press("Control+z")
    expect(suggestions).to_have_count(3, timeout=1000 * TIMEOUT)
    page.keyboard.press("s")
    best = server.request_json("images/0")["suggestions"][0]
    centre = best["x"] + best["w"] / 2, best["y"] + best["h"] / 2
    drag_pointer(page, centre, (centre[0] + 10, centre[1]))
    wait_for_boxes(server, [[best["x"] + 10, best["y"], best["w"], best["h"], 0]])
    expect(objects).to_have_count(1)


def test_boxes_are_edited_at_any_zoom_and_seen_in_second_tab(start_server, open_page):
    server = start_server()
    second_page, page = open_page(server), open_page(server)
    page.get_by_label("Sensitivity").fill("-12")
    move_pointer(page, 90, 35)
    width = page.locator("#picture").bounding_box()["width"]
    page.keyboard.press("+")
    assert page.locator("#picture").bounding_box()["width"] == pytest.approx(1.4 * width, abs=1)
    draw_box(page, (60, 20, 30, 30))
    wait_for_boxes(server, [[60, 20, 30, 30, 0]])
    click_point(page, 75, 35)
    for start, end, expected in [
        ((90, 50), (100, 60), [60, 20, 40, 40, 0]),  # a corner
        ((80, 40), (85, 35), [65, 15, 40, 40, 0]),  # the inside
    ]:
        drag_pointer(page, start, end)
        wait_for_boxes(server, [expected])
        expect(page.locator(".selected .handle")).to_have_count(9)
    handle = wait_until(page.locator(".selected .handle").last.bounding_box)
    page.mouse.move(handle["x"] + 4, handle["y"] + 4)
    page.mouse.down()
    move_pointer(page, 55, 35)
    page.mouse.up()
    wait_for_boxes(server, [[65, 15, 40, 40, 90]])
    page.keyboard.press("i")
    expect(second_page.locator(".shape.ignored")).to_have_attribute("transform", re.compile(r"rotate\(-90\)"))
    expect(page.locator(".shape.ignored.selected")).to_have_count(1)
    page.keyboard.press("Delete")
    wait_for_boxes(server, [])
    page.keyboard.press("ArrowRight")
    expect(page.locator("#image-name")).to_have_text("1.png")
    page.keyboard.press("Control+z")  # returns to the image of the edit
    expect(page.locator(".shape.ignored")).to_have_count(1)
    page.keyboard.press("Control+Shift+z")
    wait_for_boxes(server, [])


@pytest.mark.skipif(os.name == "nt", reason="Windows forbids such file names")
def test_names_stay_text_and_heic_is_shown(start_server, open_page):
    markup = "<img src=x id=injected>"
    path = shutil.copy(Path(__file__).parents[1] / "media" / "rotated.heic", f"{markup}.heic")
    Path("broken.png").write_text("text")
    server = start_server(path, "broken.png")
    server.request_json("images/0/edits", {"add": [make_box(2, 2, 8, 8)]})
    page = open_page(server)
    size = page.locator("#picture").evaluate("picture => [picture.naturalHeight, picture.naturalWidth]")
    assert tuple(size) == haarcli.read_image(path).shape[:2]
    page.get_by_label("Add a class").fill(markup)
    page.keyboard.press("Enter")
    expect(page.locator("#class-list .name")).to_have_text(["ring", markup])
    click_point(page, 6, 6)
    page.keyboard.press("2")
    expect(page.locator(".shape.object text")).to_have_text(markup)
    expect(page.locator("#image-name")).to_have_text(path)
    expect(page.locator("#injected")).to_have_count(0)
    page.get_by_role("button", name="broken.png").click()
    expect(page.locator("#image-error")).to_contain_text("broken.png: is not an image")
