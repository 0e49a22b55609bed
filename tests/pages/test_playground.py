import re

import numpy as np
import pytest
import requests
import soundfile
from browsers import OTHER_HOST, PHONE, opened, run_as_pasted, stroke_points
from playwright.sync_api import expect
from support import SEVEN, WALKING, eventually

SEND_FILES = """([type, files]) => {
    const data = new DataTransfer();
    for (const [name, text] of files) data.items.add(new File([Uint8Array.from(text, (c) => c.charCodeAt(0))], name));
    const options = {dataTransfer: data, clipboardData: data, bubbles: true};
    document.body.dispatchEvent(type === "drop" ? new DragEvent(type, options) : new ClipboardEvent(type, options));
}"""
PIXELS = "canvas => [...canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height).data]"
ASKING = re.compile(r"/playground/\w+/\d")


def send(page, how, **files):
    contents = [[name, text if isinstance(text, str) else text.decode("latin-1")] for name, text in files.items()]
    expect(page.locator("#input")).to_be_visible()
    page.evaluate(SEND_FILES, [how, contents])


def drop_from_disk(page, path):
    box, session = page.locator("#input").bounding_box(), page.context.new_cdp_session(page)
    for kind in ("dragEnter", "dragOver", "drop"):
        data = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
        session.send("Input.dispatchDragEvent", {"type": kind, "x": box["x"] + 9, "y": box["y"] + 9, "data": data})


def sample(page, label):
    return page.locator("#examples").get_by_role("button", name=label, exact=True)


def best(page):
    return page.locator(".best")


def seen(page):
    return np.reshape(page.locator(".tensor canvas").evaluate(PIXELS), (28, 28, 4))[..., :3]


def copied(page, language):
    page.get_by_role("button", name=f"Copy {language}").click()
    return page.evaluate("navigator.clipboard.readText()")


def test_a_program_still_finds_the_liveness_probe(server):
    assert requests.get(server.url, headers={"Accept": "text/html, image/gif, */*"}).json() == {"status": "alive"}


def test_it_opens_on_a_sample_and_takes_drawings_and_pasted_images(browser, gallery):
    with opened(browser, gallery.url) as page:
        expect(best(page)).to_have_text("0")
        expect(page.locator("#accuracy")).to_contain_text(re.compile(r"held-out samples.*95% interval.*It holds for"))
        page.evaluate("HTMLCanvasElement.prototype.toBlob = () => {}")  # It can take a second, so it must not be used.
        first, *rest = stroke_points(page.locator("#pad").bounding_box())
        page.mouse.move(*first), page.mouse.down()
        for point in rest:
            page.mouse.move(*point, steps=4)
        expect(best(page)).to_have_text("7")  # The button is still down.
        page.mouse.up()
        page.get_by_role("button", name="Clear").click()
        expect(page.locator(".ranking li")).to_have_count(0)
        send(page, "paste", image=SEVEN.read_bytes())
        expect(page.locator(".ranking li").first).to_contain_text("7")


def test_on_a_phone_the_answer_is_in_view_and_the_pad_stays_still(browser, gallery):
    with opened(browser, gallery.url, **PHONE, color_scheme="dark") as page:
        expect(best(page)).to_have_text("0")
        touch, pad = page.context.new_cdp_session(page), page.locator("#pad").bounding_box()
        for index, (x, y) in enumerate(stroke_points(pad)):
            kind = "touchMove" if index else "touchStart"
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y}]})
            assert page.locator("#pad").bounding_box() == pad
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        expect(best(page)).to_have_text("7")
        for part in ("#pad", ".best", ".ranking"):
            expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        expect(page.locator("body")).to_have_css("background-color", "rgb(15, 20, 28)")

        page.locator("#model").select_option("squares")
        expect(page.locator("#pad")).to_have_css("touch-action", "auto")  # A swipe over a photo scrolls.
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Camera").tap()
        assert chooser.value.element.get_attribute("capture") == "environment"


def test_a_long_log_gets_a_timeline_with_its_faults_said_at_once(browser, gallery, faulty_log, log_text):
    with opened(browser, gallery.url, "?model=shakes") as page:
        expect(page.locator("#takes")).to_contain_text("Columns: x, y, z. Time step: 0.02")
        send(page, "drop", log=faulty_log)
        stretches = page.locator(".band button")
        expect(stretches).to_have_text(["rest", "shake", "rest", "failed", "rest", "shake", "not used"])
        expect(page.locator("#problems")).to_contain_text(re.compile("2 of 39 windows failed.*line 402.*10 steps not"))
        ticks = page.locator("#chart .ticks span").all()
        lanes, ten = page.locator("#chart .lanes").bounding_box(), ticks[-2].bounding_box()
        assert [tick.text_content() for tick in ticks] == ["0", "2", "4", "6", "8", "10", "12"]
        assert (ten["x"] + ten["width"] / 2 - lanes["x"]) / lanes["width"] == pytest.approx(500 / 610, abs=0.005)

        stretches.nth(1).click()
        expect(best(page)).to_have_text("shake")
        expect(page.locator("#part-name")).to_contain_text(re.compile(r"of 39, 4\.\d+ to "))
        expect(page.locator(".seen .for")).to_have_text("for shake")
        expect(page.locator(".seen .axis")).to_contain_text("step")
        expect(page.locator(".seen .channel")).to_have_text(["x", "y", "z"])
        page.get_by_role("button", name="Show it").first.click()
        expect(page.get_by_role("alert")).to_contain_text("line 402")
        page.locator("#part").press("End")
        expect(page.locator("#part-name")).to_contain_text("Window 39 of 39")

        send(page, "drop", shorter=log_text(140))
        expect(page.locator("#part-name")).to_contain_text("Window 4 of 8")  # It is the middle, and not the last.
        send(page, "drop", long=log_text(9000))
        expect(stretches).to_have_count(60)
        stretches.last.click()
        expect(page.locator("#part-name")).to_contain_text(re.compile(r"Window 59\d of 599"))
        expect(page.locator(".seen .lane")).to_have_count(3)
        page.locator("#signal").press("Space")
        expect(page.locator("#file-name")).to_contain_text("of which this is the start")
        expect(stretches).to_have_count(60)


def test_unfamiliar_input_is_called_so(browser, gallery, log_text):
    header, *rows = log_text(300).splitlines()
    for index in range(180, 240):  # The sensor reports in another unit.
        time, *values, label = rows[index].split(",")
        rows[index] = ",".join([time, *(str(1000 * float(value)) for value in values), label])
    log = "\n".join([header, *rows])
    with opened(browser, gallery.url, "?model=shakes") as page:
        expect(page.locator("#unknown")).to_contain_text("is called unfamiliar")
        send(page, "drop", log=log)
        marked = sum(
            each["unfamiliar"] for each in requests.post(f"{gallery.url}/predictions/shakes?details=true", log).json()
        )
        expect(page.locator("#problems")).to_contain_text(f"{marked} of 19 windows unfamiliar")
        expect(page.locator(".odd")).to_have_count(marked)
        page.locator(".band button", has_text="unfamiliar").last.click()
        expect(best(page)).to_have_text("Unfamiliar")
        expect(page.locator(".answer")).to_contain_text("do not rely on these labels")
        page.locator(".band button").first.click()
        expect(best(page)).to_have_text("rest")

        page.locator("#model").select_option("vigil")  # For a one-class model, the unlike is a label.
        expect(page.locator("#unknown")).to_contain_text("is called unusual")
        send(page, "drop", log=log)
        expect(page.locator(".band button")).to_have_text(["normal", "unusual"])
        page.locator(".band button").last.click()
        expect(best(page)).to_have_text("unusual")


def test_a_sound_can_be_played_and_its_timeline_shows_the_part_that_is_heard(browser, gallery, files, tmp_path):
    tone, _ = soundfile.read(files / "tones/high/0.wav")
    soundfile.write(tmp_path / "long.wav", np.concatenate([np.zeros(1000), tone, np.zeros(1000)]), 8000)
    brightest_row = """canvas => {
        const column = canvas.getContext("2d").getImageData(470, 0, 1, 324).data.filter((_, at) => at % 4 === 1);
        return column.indexOf(Math.max(...column)) / 324;
    }"""
    with opened(browser, gallery.url, "?model=tones") as page:
        expect(page.locator("#takes")).to_contain_text("8000 Hz")
        page.locator("#file").set_input_files(tmp_path / "long.wav")
        expect(page.locator(".band button")).to_have_text(["not used", "high", "not used"])
        expect(page.locator(".band button").nth(1)).to_have_attribute("title", "high, 0.125 to 0.375 s")
        assert abs(page.locator("#spectrogram").evaluate(brightest_row) - (1 - 3000 / 4000)) < 0.02
        assert page.locator("#player").evaluate("player => player.play().then(() => player.duration)") == 0.5
        page.locator("#clear").click()
        expect(page.locator("#sound")).to_be_hidden(), expect(page.locator("#timeline")).to_be_hidden()


def test_no_answer_outlives_its_input_and_a_hung_request_blocks_nothing(browser, gallery):
    with opened(browser, gallery.url) as page:
        expect(page.locator(".seen .for")).to_have_text("for 0")
        page.clock.install()
        held = []
        page.route(ASKING, lambda route: held.append(route), times=2)
        sample(page, "1").click()
        expect(page.locator(".answer")).to_contain_text("Asking the model")
        expect(best(page)).to_be_empty(), expect(page.locator(".tensor canvas")).to_have_count(0)
        eventually(lambda: page.title() and len(held) == 1)
        sample(page, "2").click()
        eventually(lambda: page.title() and len(held) == 2)
        held[0].continue_()  # This is the late answer about the 1.
        page.clock.fast_forward(31_000)
        expect(page.get_by_role("alert")).to_have_text("The server did not answer in 30 seconds.")
        expect(best(page)).to_be_empty()
        page.get_by_role("button", name="Try again").click()
        expect(best(page)).to_have_text("2")


def test_it_recovers_from_a_server_that_was_down(browser, gallery):
    with opened(browser, gallery.url) as page:
        expect(best(page)).to_have_text("0")
        page.context.set_offline(True)
        page.locator("#model").select_option("motion")
        expect(page.get_by_role("status")).to_contain_text("cannot be reached")
        page.context.set_offline(False)
        expect(page.locator("#card-title")).to_have_text("About motion:1")
        expect(best(page)).to_have_text("Badminton")


def test_a_model_and_version_have_an_address_and_keep_their_input(browser, gallery):
    with opened(browser, gallery.url, "?model=digits&version=2") as page:
        sample(page, "7").click()
        expect(best(page)).to_have_text("<b id=injected>7</b>")
        expect(page.locator("#curl")).to_contain_text("/predictions/digits/2")
        assert page.locator("#injected").count() == 0
        page.locator("#version").select_option("1")
        expect(best(page)).to_have_text("7")
        page.locator("#model").select_option("motion")
        expect(page).to_have_url(f"{gallery.url}/?model=motion&version=1")
        page.go_back()
        expect(best(page)).to_have_text("7")
        page.go_forward(), page.reload()
        expect(page.locator("#card-title")).to_have_text("About motion:1")
        page.goto(f"{gallery.url}/?model=digits&version=9")
        expect(page.get_by_role("status")).to_contain_text("9")
        page.locator("#model").select_option("digits")
        expect(best(page)).to_have_text("0")


def test_two_versions_are_compared_on_one_input(browser, gallery, log_text):
    with opened(browser, gallery.url, "?model=shakes") as page:
        send(page, "drop", log=log_text(600))
        expect(page.locator(".band")).to_have_count(1)
        page.get_by_label("Compare with").select_option("2")
        expect(page.locator(".band button")).to_have_text(["rest", "shake"] * 2 + ["rest", "tremble"] * 2)
        share = re.search(r"agree on ([\d.]+)%", page.locator("#verdict").text_content())[1]
        assert float(share) == pytest.approx(50, abs=6)
        page.locator(".band button").last.click()
        expect(best(page)).to_have_text(["shake", "tremble"])
        expect(page.locator(".seen .for")).to_have_text(["for shake", "for tremble"])
        assert page.url.endswith("version=1&compare=2")


def test_an_explanation_on_a_colour_picture_has_the_only_colours(browser, gallery, files):
    with opened(browser, gallery.url, "?model=squares") as page:
        green = (files / "squares/green/0.png").read_bytes()
        send(page, "drop", first=green, second=SEVEN.read_bytes())
        expect(page.locator(".legend")).to_contain_text("for green against green")
        explained = seen(page)
        page.get_by_label("Show what drove the answer").uncheck()
        plain = seen(page)
        importance = np.array(requests.post(f"{gallery.url}/explanations/squares", green).json()["importance"])
        warmth = explained[..., 0] - explained[..., 2]
        assert np.ptp(plain[0, 0]) > 200 and np.corrcoef(warmth.flat, importance.flat)[0, 1] > 0.98
        page.get_by_role("button", name="second").click()
        expect(page.locator("#file-name")).to_have_text("second")


def test_a_photo_comes_from_the_camera(browser, gallery):
    with opened(browser, gallery.url, "?model=squares", permissions=["camera"]) as page:
        page.get_by_role("button", name="Camera").click()
        expect(page.locator("#viewfinder")).to_be_visible()
        page.evaluate("window.track = document.querySelector('video').srcObject.getTracks()[0]")
        page.get_by_role("button", name="Take the photo").click()
        expect(page.locator(".ranking li").first).to_contain_text("green")  # Chromium's test camera shows green.
        assert page.evaluate("track.readyState") == "ended"


def test_a_problem_is_told_by_its_real_cause(browser, gallery, files, log_text, tmp_path):
    with opened(browser, gallery.url, "?model=motion") as page:
        alert = page.get_by_role("alert")
        page.get_by_role("textbox", name="Signal").fill(str([[0.5] * 99] * 6))
        expect(alert).to_contain_text("With 99 steps, it is too short.")
        page.locator("#file").set_input_files(files / "tones/low/0.wav")
        expect(alert).to_contain_text("The sound has 1 channel of 0.25 seconds")
        drop_from_disk(page, tmp_path)
        expect(alert).to_contain_text("is a folder")
        for name in ("kept.json", "changed.json"):
            (tmp_path / name).write_text(WALKING.read_text())
        page.locator("#file").set_input_files([tmp_path / "kept.json", tmp_path / "changed.json"])
        expect(best(page)).to_have_text("Walking")
        (tmp_path / "changed.json").unlink()
        page.get_by_role("button", name="changed.json").click()
        expect(alert).to_contain_text("changed or moved")
        page.locator("#model").select_option("shakes")
        expect(page.locator("#card-title")).to_contain_text("shakes")
        page.get_by_role("textbox", name="Signal").fill(log_text(20))
        expect(alert).to_contain_text("The recording has 20 steps, and the model needs at least 30.")


def test_the_copied_calls_run_as_pasted_in_an_empty_folder(browser, gallery, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    name = '-it\'s $(a) "b" [1] <img src=x>.png'
    (tmp_path / name).write_bytes(SEVEN.read_bytes())
    with opened(browser, gallery.url, permissions=["clipboard-read", "clipboard-write"]) as page:
        page.clock.install()

        def labels_from(folder):
            calls = [copied(page, language) for language in ("curl", "Python")]
            expect(page.get_by_role("button", name="Copied")).not_to_have_count(0)
            page.clock.fast_forward(2000)
            expect(page.get_by_role("button", name="Copied")).to_have_count(0)
            return {run_as_pasted(call, folder)["label"] for call in calls}

        expect(best(page)).to_have_text("0")
        assert labels_from(empty) == {"0"}
        page.locator("#file").set_input_files(tmp_path / name)
        expect(best(page)).to_have_text("7")
        assert labels_from(empty) == {"7"}
        page.get_by_label("Put the input in the call").uncheck()
        expect(page.locator("#calls-note")).to_contain_text(f"the folder that holds {name}")
        assert labels_from(tmp_path) == {"7"} and not list(empty.iterdir())


def test_a_key_over_plain_http_by_the_keyboard_alone(browser, keyed_server, tmp_path):
    with opened(browser, f"http://{OTHER_HOST}:{keyed_server.port}") as page:
        assert page.evaluate("[isSecureContext, navigator.clipboard]") == [False, None]
        expect(page.get_by_role("status")).to_have_text("Enter the server's API key.")
        page.keyboard.type("sésame€\n")
        expect(page.get_by_role("status")).to_contain_text("That API key is wrong")
        page.keyboard.type("sesame\n")
        expect(best(page)).to_have_text("0")
        expect(page.get_by_role("button", name="Camera")).to_be_hidden()
        while page.evaluate("document.activeElement.title") != "3":
            page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(best(page)).to_have_text("3")
        page.locator("#model").evaluate("model => model.after(document.createElement('textarea'))")
        for language in ("curl", "Python"):
            page.get_by_role("button", name=f"Copy {language}").press("Enter")
            page.locator("header textarea").fill("")
            page.locator("header textarea").press("Control+V")
            call = page.locator("header textarea").input_value().replace(OTHER_HOST, "127.0.0.1")
            assert "sesame" not in call and run_as_pasted(call, tmp_path, CONVSERVE_API_KEY="sesame")["label"] == "3"


def test_a_key_that_is_added_while_the_page_is_open_is_asked_for_and_loses_nothing(browser, server, keyed_server):
    with opened(browser, server.url, "?model=motion") as page:
        expect(best(page)).to_have_text("Badminton")
        page.route("**/*", lambda route: route.continue_(url=route.request.url.replace(server.url, keyed_server.url)))
        page.get_by_role("textbox", name="Signal").fill(WALKING.read_text())
        expect(page.get_by_role("alert")).to_have_text("Enter the server's API key.")
        for key in ("wrong", "sesame"):
            page.get_by_label("API key").fill(key)
            page.get_by_role("button", name="Use key").click()
        expect(best(page)).to_have_text("Walking")
        expect(page.get_by_label("API key")).to_be_hidden()
        page.unroute_all(behavior="ignoreErrors")
