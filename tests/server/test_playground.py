import json
import os
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import requests
import soundfile
from convserve.training import train
from playwright.sync_api import expect
from support import SEVEN, WALKING, best, running

from convserve.store.versions import Store

SEVEN_STROKE = [(0.25, 0.25), (0.5, 0.25), (0.72, 0.25), (0.58, 0.5), (0.45, 0.8)]
SEND_FILE = """([type, name, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], name));
    const options = {dataTransfer: data, clipboardData: data, bubbles: true};
    document.body.dispatchEvent(type === "drop" ? new DragEvent(type, options) : new ClipboardEvent(type, options));
}"""


@contextmanager
def opened(browser, server, **options):
    """The page must need no other host, and raise no error."""
    with browser.new_context(**options) as context:
        page, fetched, errors = context.new_page(), [], []
        page.set_default_timeout(20_000)
        expect.set_options(timeout=20_000)
        page.on("request", lambda request: fetched.append(request.url.removeprefix("blob:")))
        page.on("pageerror", errors.append)
        page.goto(server.url)
        yield page
        assert not errors and all(url.startswith(server.url) for url in fetched)


def points(page):
    box = page.locator("#pad").bounding_box()
    return [(box["x"] + x * box["width"], box["y"] + y * box["height"]) for x, y in SEVEN_STROKE]


def seen(page):
    return page.locator("#seen").evaluate("canvas => canvas.toDataURL()")


def test_a_program_still_finds_the_liveness_probe(server):
    assert requests.get(server.url, headers={"Accept": "text/html, image/gif, */*"}).json() == {"status": "alive"}


def test_drawing_samples_and_the_overlay(browser, server):
    with opened(browser, server) as page:
        expect(page.locator("#card")).to_contain_text("held-out samples")
        first, *rest = points(page)
        page.mouse.move(*first), page.mouse.down()
        for point in rest:
            page.mouse.move(*point, steps=4)
        expect(page.locator("#best")).to_have_text("7")  # before the button is released
        page.mouse.up()
        page.get_by_role("button", name="0", exact=True).click()
        expect(page.locator("#best")).to_have_text("0")
        with_overlay = seen(page)
        page.get_by_label("Show what drove the answer").uncheck()
        assert seen(page) != with_overlay
        page.get_by_role("button", name="Clear").click()
        expect(page.locator("#ranking li")).to_have_count(0)
        page.evaluate(SEND_FILE, ["paste", "image.png", list(SEVEN.read_bytes())])
        expect(page.locator("#ranking li").first).to_contain_text("7")


def test_a_finger_on_a_phone_in_the_dark(browser, server):
    phone = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True, "color_scheme": "dark"}
    with opened(browser, server, **phone) as page:
        expect(page.locator("#pad")).to_be_visible()
        touch = page.context.new_cdp_session(page)
        for index, (x, y) in enumerate(points(page)):
            kind = "touchMove" if index else "touchStart"
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y}]})
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        expect(page.locator("#best")).to_have_text("7")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        expect(page.locator("body")).to_have_css("background-color", "rgb(15, 20, 28)")


def test_signals_logs_and_errors(browser, server, log_text):
    with opened(browser, server) as page:
        page.get_by_label("Model", exact=False).first.select_option("motion")
        page.get_by_role("textbox", name="Signal").fill(WALKING.read_text())
        expect(page.locator("#best")).to_have_text("Walking")
        page.get_by_role("textbox", name="Signal").fill("[1, 2, 3]")
        refusal = requests.post(f"{server.url}/predictions/motion", "[1, 2, 3]").json()["message"]
        expect(page.get_by_role("alert")).to_have_text(refusal)
        page.locator("#model").select_option("shakes")
        expect(page.locator("#takes")).to_contain_text("Columns: x, y, z")
        page.evaluate(SEND_FILE, ["drop", "log.csv", list(log_text(300).encode())])
        expect(page.locator("#best")).to_have_text("rest")
        page.get_by_label("Window 1 of 19").press("End")
        expect(page.locator("#best")).to_have_text("shake")
        page.evaluate(SEND_FILE, ["drop", "long.csv", list(log_text(6000).encode())])
        expect(page.locator("#part-name")).to_contain_text("of 399")
        expect(page.locator("#legend")).to_contain_text("explains up to")
        expect(page.locator("#ranking li")).to_have_count(2)


def test_a_key_and_the_keyboard_alone_and_the_copied_calls_run(browser, keyed_server, tmp_path):
    name = '-it\'s $(a) "b" [1] <img src=x>.png'
    (tmp_path / name).write_bytes(SEVEN.read_bytes())
    with opened(browser, keyed_server, permissions=["clipboard-read", "clipboard-write"]) as page:
        expect(page.get_by_role("status").first).to_contain_text("API key")
        page.get_by_label("API key").focus()
        page.keyboard.type("sesame\n")
        expect(page.locator("#examples button")).to_have_count(10)
        while not page.evaluate("document.activeElement.title"):
            page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.locator("#best")).to_have_text("0")
        page.locator("#file").set_input_files(tmp_path / name)
        expect(page.locator("#file-name")).to_have_text(name)
        for language, runner in [("curl", ["sh", "-c"]), ("Python", [sys.executable, "-c"])]:
            page.get_by_role("button", name=f"Copy {language}").press("Enter")
            call = page.evaluate("navigator.clipboard.readText()")
            env = os.environ | {"CONVSERVE_API_KEY": "sesame"}
            printed = subprocess.check_output([*runner, call], cwd=tmp_path, env=env, text=True)
            assert "sesame" not in call and best(json.loads(printed.replace("'", '"'))) == "7"


def test_labels_stay_text_and_versions_can_be_picked(browser, own_store):
    bundle, marked = Store(own_store).find("digits"), tuple(f"<b id=injected>{digit}</b>" for digit in range(10))
    files = {file: bundle.read(file) for file in bundle.manifest.files}
    Store(own_store).publish("digits", bundle.manifest.model_copy(update={"labels": marked}), files)
    with running("serve", "--store", own_store, "--workers", 1) as server, opened(browser, server) as page:
        page.get_by_role("button", name="7", exact=True).click()
        expect(page.locator("#best")).to_have_text("7")
        page.locator("#version").select_option("2")
        expect(page.locator("#best")).to_have_text(marked[7])
        expect(page.locator("#curl")).to_contain_text("/predictions/digits/2")
        assert page.locator("#injected").count() == 0


def test_a_sound_can_be_played_and_shows_its_spectrogram(browser, tmp_path):
    for label, hertz in [("low", 500), ("high", 3000)]:
        (tmp_path / "clips" / label).mkdir(parents=True)
        for take in range(6):
            tone = 0.3 * np.sin(2 * np.pi * hertz * np.arange(2000) / 8000) + np.random.default_rng(take).normal(
                0, 0.01, 2000
            )
            soundfile.write(tmp_path / "clips" / label / f"{take}.wav", tone, 8000)
    train(tmp_path / "clips", "tones", arch="linear", epochs=20, store=tmp_path / "store", runs=tmp_path, quiet=True)
    brightest_row = """canvas => {
        const column = canvas.getContext("2d").getImageData(400, 0, 1, 328).data.filter((_, at) => at % 4 === 1);
        return column.indexOf(Math.max(...column)) / 328;
    }"""
    with running("serve", "--store", tmp_path / "store", "--workers", 1) as server, opened(browser, server) as page:
        expect(page.locator("#takes")).to_contain_text("8000 Hz")
        page.locator("#file").set_input_files(tmp_path / "clips/high/0.wav")
        expect(page.locator("#best")).to_have_text("high")
        assert abs(page.locator("#spectrogram").evaluate(brightest_row) - (1 - 3000 / 4000)) < 0.02
        assert page.locator("#player").evaluate("player => player.play().then(() => player.duration)") == 0.25
        page.locator("#clear").click()
        expect(page.locator("#sound")).to_be_hidden()
