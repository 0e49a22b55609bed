import pytest
import requests
from browsers import opened, run_as_pasted
from jsonschema import Draft202012Validator
from playwright.sync_api import expect
from support import SEVEN, best


@pytest.fixture(scope="module")
def document(server):
    return requests.get(f"{server.url}/openapi.json").json()


def assert_described(reply, operation, document):
    """The reply fits its schema, which here allows no field that it does not name."""
    response = operation["responses"][str(reply.status_code)]
    if "$ref" in response:
        response = document["components"]["responses"][response["$ref"].rpartition("/")[2]]
    schemas = {
        name: schema | ({"additionalProperties": False} if schema.get("properties") else {})
        for name, schema in document["components"]["schemas"].items()
    }
    schema = response["content"]["application/json"]["schema"] | {"components": {"schemas": schemas}}
    Draft202012Validator(schema).validate(reply.json())


def test_every_example_works_and_every_reply_is_as_described(server, document):
    paths = document["paths"]
    assert {"/predictions/digits/{version}", "/v1/models/shakes:predict", "/invocations"} <= paths.keys()
    for path, methods in paths.items():
        for method, operation in methods.items():
            example = operation["requestBody"]["content"]["application/json"]["example"] if method == "post" else None
            given = {each["name"]: each["example"] for each in operation.get("parameters", []) if "example" in each}
            url = server.url + path.format(version=given.pop("version", None))
            reply = requests.request(method, url, json=example, params=given)
            assert reply.status_code == 200, path
            assert_described(reply, operation, document)
            if example:
                refusal = requests.post(url, json=[], params=given)
                assert refusal.status_code == 400
                assert_described(refusal, operation, document)


def test_a_log_with_a_failed_window_is_as_described(server, document, faulty_log):
    for path, options in [("/predictions/shakes", "?details=true"), ("/explanations/shakes", "")]:
        reply = requests.post(server.url + path + options, faulty_log)
        assert sum("error" in window for window in reply.json()) == 2
        assert_described(reply, document["paths"][path]["post"], document)


def test_the_page_is_enough_to_write_a_client_from(browser, keyed_server, tmp_path):
    with opened(browser, keyed_server.url, "docs", permissions=["clipboard-read", "clipboard-write"]) as page:
        expect(page.get_by_role("status")).to_contain_text("API key")
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")
        expect(page.locator("#introduction")).to_contain_text("Authorization: Bearer KEY")
        expect(page.locator("#routes-shakes")).to_contain_text("Columns: x, y, z")
        expect(page.locator("#errors tr", has_text="413")).to_contain_text("RequestTooLargeException")
        expect(page.locator("#objects")).to_contain_text("unlike the training data")
        card = page.locator("details", has_text="/predictions/digits/{version}")
        card.locator("summary").click()
        card.get_by_label("version").fill("1"), card.get_by_label("top_k").fill("2")
        card.get_by_role("button", name="Copy curl").click()
        call = page.evaluate("navigator.clipboard.readText()")
        answer = run_as_pasted(call, tmp_path, CONVSERVE_API_KEY="sesame")
        assert "/digits/1?top_k=2" in call and (best(answer), len(answer)) == ("7", 2)
        card.locator("textarea").fill('"<img src=x>"')
        card.get_by_role("button", name="Send", exact=True).click()
        expect(card.locator(".reply")).to_contain_text("<img src=x>")
        card.locator("input[type=file]").set_input_files(SEVEN)
        card.get_by_role("button", name="Send", exact=True).click()
        expect(card.locator(".reply")).to_contain_text('200 {"7":')
