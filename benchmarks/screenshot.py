"""The manual's pictures of the playground, taken from a running server.

python -m benchmarks.screenshot 'http://127.0.0.1:8080/?model=digits' docs/images/playground.png
python -m benchmarks.screenshot 'http://127.0.0.1:8080/?model=activity' docs/images/recordings.png --file monday.csv
"""

import argparse
import math
import shutil

from playwright.sync_api import sync_playwright

TURNS = [math.radians(degrees) for degrees in range(-150, 91, 12)]
THREE = [(0.47 + 0.17 * math.cos(turn), 0.32 + 0.15 * math.sin(turn)) for turn in TURNS]
THREE += [(0.47 + 0.21 * math.cos(turn), 0.65 - 0.18 * math.sin(turn)) for turn in reversed(TURNS)]
WIDTH = 1100


def draw_a_three(page):
    box = page.locator("#pad").bounding_box()
    for index, (x, y) in enumerate(THREE):
        page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
        if not index:
            page.mouse.down()
    page.mouse.up()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("address")
    parser.add_argument("picture")
    parser.add_argument("--file", help="The input. Without one, a 3 is drawn.")
    arguments = parser.parse_args()
    with sync_playwright() as driver:
        quiet = ["--disable-background-networking"]
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page = browser.new_page(viewport={"width": WIDTH, "height": 1200})
        page.goto(arguments.address)
        page.wait_for_selector("#input")
        if arguments.file:
            page.set_input_files("#file", arguments.file)
        else:
            draw_a_three(page)
        page.wait_for_selector(".tensor canvas")
        results = page.locator("#results").bounding_box()
        height = results["y"] + results["height"] + 8
        page.screenshot(path=arguments.picture, clip={"x": 0, "y": 0, "width": WIDTH, "height": height})
