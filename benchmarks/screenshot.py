"""The playground's picture for the manual: python -m benchmarks.screenshot [URL of a running convserve demo]"""

import math
import shutil
import sys

from playwright.sync_api import expect, sync_playwright

TURNS = [math.radians(degrees) for degrees in range(-150, 91, 12)]
THREE = [(0.47 + 0.17 * math.cos(turn), 0.32 + 0.15 * math.sin(turn)) for turn in TURNS]
THREE += [(0.47 + 0.21 * math.cos(turn), 0.65 - 0.18 * math.sin(turn)) for turn in reversed(TURNS)]

if __name__ == "__main__":
    with sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        page = browser.new_page(viewport={"width": 1000, "height": 672})
        page.goto(sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8080")
        box = page.wait_for_selector("#pad").bounding_box()
        for index, (x, y) in enumerate(THREE):
            page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
            if not index:
                page.mouse.down()
        page.mouse.up()
        page.wait_for_timeout(1500)
        expect(page.locator(".best")).to_have_text("3")
        page.screenshot(path="docs/images/playground.png")
