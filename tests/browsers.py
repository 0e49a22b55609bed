"""What the tests of pages share: Chromium through Playwright, and Debian's Firefox through WebDriver BiDi."""

import base64
import itertools
import json
import os
import subprocess
import sys
from contextlib import contextmanager

from playwright.sync_api import expect
from support import eventually, free_ports, require
from websockets.sync.client import connect

OTHER_HOST = "playground.test"  # Both browsers take it for 127.0.0.1, but do not trust it as they trust localhost.
PHONE = {"viewport": {"width": 390, "height": 664}, "has_touch": True, "is_mobile": True}
SEVEN_STROKE = [(0.25, 0.25), (0.5, 0.25), (0.72, 0.25), (0.58, 0.5), (0.45, 0.8)]
FIREFOX_PREFERENCES = {
    "network.dns.forceResolve": "127.0.0.1",  # No name leads off this machine.
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.normandy.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "toolkit.telemetry.enabled": False,
    "dom.ipc.processPrelaunch.enabled": False,
}


@contextmanager
def opened(browser, origin, address="", **options):
    """The page must need no other host, and raise no error."""
    with browser.new_context(**options) as context:
        page, fetched, errors = context.new_page(), [], []
        page.set_default_timeout(30_000)
        expect.set_options(timeout=30_000)
        page.on("request", lambda request: fetched.append(request.url.removeprefix("blob:")))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"{origin}/{address}")
        yield page
        assert not errors and all(url.startswith((origin, "data:")) for url in fetched)


def run_as_pasted(call, folder, **env):
    """Return the answer that a copied call prints. Python runs with no package at all."""
    if call.startswith("import"):
        command = [sys.executable, "-I", "-S", "-c", call.replace("print(", "print(json.dumps(").rstrip() + ")"]
    else:
        require("curl")
        command = ["sh", "-c", call]
    return json.loads(subprocess.check_output(command, cwd=folder, env=os.environ | env, text=True))


def stroke_points(box):
    return [(box["x"] + x * box["width"], box["y"] + y * box["height"]) for x, y in SEVEN_STROKE]


class Firefox:
    """One tab. Playwright drives only its own build of Firefox."""

    def __init__(self, socket):
        self._socket, self._ids, self.errors = socket, itertools.count(), []
        self._send("session.new", capabilities={})
        self._send("session.subscribe", events=["log.entryAdded"])
        self._tab = self._send("browsingContext.getTree")["contexts"][0]["context"]
        self._send("browsingContext.setViewport", context=self._tab, viewport={"width": 1280, "height": 1400})

    def _send(self, method, **params):
        self._socket.send(json.dumps({"id": next(self._ids), "method": method, "params": params}))
        while (reply := json.loads(self._socket.recv(120)))["type"] == "event":
            if reply["params"]["type"] == "javascript":
                self.errors.append(reply["params"]["text"])
        assert reply["type"] == "success", reply
        return reply["result"]

    def _run(self, expression):
        outcome = self._send("script.evaluate", expression=expression, target={"context": self._tab}, awaitPromise=True)
        assert outcome["type"] == "success", outcome
        return outcome["result"]

    def _act(self, kind, actions):
        self._send("input.performActions", context=self._tab, actions=[{"type": kind, "id": kind, "actions": actions}])

    def go(self, url):
        self._send("browsingContext.navigate", context=self._tab, url=url, wait="complete")

    def value(self, expression):
        return json.loads(self._run(f"JSON.stringify(({expression}) ?? null)")["value"])

    def text(self, selector):
        """An element that is not on screen has none."""
        found = f"document.querySelector({json.dumps(selector)})"
        return self.value(f"{found}?.checkVisibility({{visibilityProperty: true}}) ? {found}.innerText : ''")

    def wait_for(self, selector, text):
        eventually(lambda: text in self.text(selector))

    def box(self, selector):
        found = f"document.querySelector({json.dumps(selector)})"
        return self.value(f"{found}.scrollIntoView({{block: 'nearest'}}), {found}.getBoundingClientRect()")

    def drag(self, points):
        first, *rest = ({"type": "pointerMove", "x": round(x), "y": round(y)} for x, y in points)
        self._act("pointer", [first, {"type": "pointerDown", "button": 0}, *rest, {"type": "pointerUp", "button": 0}])

    def click(self, selector):
        box = self.box(selector)
        self.drag([(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)])

    def type(self, text):
        self._act("key", [{"type": move, "value": key} for key in text for move in ("keyDown", "keyUp")])

    def press_with_control(self, key):
        control = "\ue009"
        moves = [("keyDown", control), ("keyDown", key), ("keyUp", key), ("keyUp", control)]
        self._act("key", [{"type": move, "value": value} for move, value in moves])

    def choose(self, selector, path):
        chooser = {"sharedId": self._run(f"document.querySelector({json.dumps(selector)})")["sharedId"]}
        self._send("input.setFiles", context=self._tab, element=chooser, files=[str(path)])

    def screenshot(self):
        return base64.b64decode(self._send("browsingContext.captureScreenshot", context=self._tab)["data"])


@contextmanager
def firefox(home):
    require("firefox-esr")
    lines = [f"user_pref({json.dumps(name)}, {json.dumps(value)});" for name, value in FIREFOX_PREFERENCES.items()]
    (home / "user.js").write_text("\n".join(lines))
    port, log = free_ports(1), home / "firefox.log"
    command = ["firefox-esr", "--headless", "--no-remote", "--profile", home, "--remote-debugging-port", str(port)]
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | {"HOME": str(home)}) as process,
    ):
        try:
            eventually(lambda: "BiDi listening" in log.read_text(), 120)
            with connect(f"ws://127.0.0.1:{port}/session", proxy=None, max_size=None) as socket:
                yield Firefox(socket)
        finally:
            process.terminate()
