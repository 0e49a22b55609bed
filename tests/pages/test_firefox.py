"""The pages in Firefox, over plain HTTP from a name that is not localhost, where there is no clipboard API."""

import pytest
from browsers import OTHER_HOST, firefox, run_as_pasted, stroke_points
from support import eventually


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with firefox(tmp_path_factory.mktemp("firefox")) as tab:
        yield tab
        assert not tab.errors


@pytest.fixture
def origin(gallery):
    return f"http://{OTHER_HOST}:{gallery.port}"


def test_a_drawing_is_answered_and_its_call_is_copied(tab, origin, tmp_path):
    tab.go(origin)
    assert tab.value("[isSecureContext, navigator.clipboard]") == [False, None]
    tab.wait_for(".best", "0")
    tab.drag(stroke_points(tab.box("#pad")))
    tab.wait_for(".seen .for", "for 7")
    tab.value("document.querySelector('h1').after(document.createElement('textarea'))")
    for language in ("curl", "python"):
        tab.click(f"[data-copies={language}]")
        tab.click("header textarea"), tab.press_with_control("a"), tab.press_with_control("v")
        eventually(lambda: "details=true" in tab.value("document.querySelector('header textarea').value"))
        call = tab.value("document.querySelector('header textarea').value").replace(OTHER_HOST, "127.0.0.1")
        assert call.startswith("import") == (language == "python") and run_as_pasted(call, tmp_path)["label"] == "7"
        tab.value("document.querySelector('header textarea').value = ''")


def test_a_log_and_a_sound_get_timelines(tab, origin, faulty_log, files, tmp_path):
    (tmp_path / "log.csv").write_text(faulty_log)
    tab.go(f"{origin}/?model=shakes")
    tab.wait_for("#takes", "Columns")
    tab.choose("#file", tmp_path / "log.csv")
    tab.wait_for("#problems", "2 of 39 windows failed")
    tab.click(".band button[title^=shake]")
    tab.wait_for(".seen .for", "for shake")
    assert tab.box("#chart .lane path")["width"] == pytest.approx(tab.box(".band")["width"], rel=0.02)
    tab.go(f"{origin}/?model=tones")
    tab.wait_for("#takes", "8000 Hz")
    tab.choose("#file", files / "tones/high/0.wav")
    tab.wait_for(".band", "high")
    assert tab.box("#spectrogram")["width"] > 200


def test_the_docs_take_a_key_and_send_a_request(tab, keyed_server):
    tab.go(f"http://{OTHER_HOST}:{keyed_server.port}/docs")
    tab.wait_for("#notice", "API key")
    tab.click("#key"), tab.type("sesame\ue007")
    tab.wait_for("summary", "/predictions/digits")
    tab.click("summary"), tab.click("details .primary")
    tab.wait_for(".reply", '200\n{"7":')
