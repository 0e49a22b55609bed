import requests
from playwright.sync_api import expect
from support import SEVEN


def test_every_example_works(server):
    paths = requests.get(f"{server.url}/openapi.json").json()["paths"]
    assert {"/predictions/digits", "/v1/models/shakes:predict", "/v2/models/motion/infer"} <= paths.keys()
    for path, methods in paths.items():
        for method, operation in methods.items():
            example = operation["requestBody"]["content"]["application/json"]["example"] if method == "post" else None
            assert requests.request(method, server.url + path, json=example).status_code == 200, path


def test_the_docs_page_in_a_browser(browser, keyed_server):
    server = keyed_server
    with browser.new_page() as page:
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(f"{server.url}/docs")
        expect(page.get_by_role("status")).to_contain_text("API key")
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")
        card = page.locator("details", has_text="/predictions/digits")
        card.locator("summary").click()
        card.locator("textarea").fill('"<img src=x>"')
        card.get_by_role("button", name="Send", exact=True).click()
        expect(card.locator("pre")).to_contain_text("<img src=x>")
        card.locator("input").set_input_files(SEVEN)
        card.get_by_role("button", name="Send", exact=True).click()
        expect(card.locator("pre")).to_contain_text('200 {"7":')
        assert all(url.startswith(server.url) for url in fetched)
