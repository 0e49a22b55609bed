import numpy as np
from browsers import PHONE, opened
from playwright.sync_api import expect

from convserve.items import Item
from convserve.reports.evaluation import Evaluation
from convserve.reports.page import MEANINGS, write_report


def test_a_training_run_has_curves_over_its_epochs(browser, gallery, files):
    folder = next(files.glob("runs/squares/*"))
    with opened(browser, folder.as_uri(), "report.html") as page:
        loss = page.get_by_role("img", name="Training loss")
        expect(loss.locator("text:not(.up)")).to_have_text(["0", "5", "10", "15", "20", "25", "30", "epoch"])
        expect(loss.locator("text.up").first).to_have_text("0")
        expect(page.locator(".figures small")).to_have_text(list(MEANINGS.values()))


def test_signals_share_a_scale_and_all_fits_a_phone(browser, tmp_path):
    labels, result = [f"misalignment{index}" for index in range(10)], Evaluation()
    for index, label in enumerate(labels):
        wave = (index + 1) * np.sin(np.arange(1000, dtype=np.float32) / 30)[None]
        for count in range(300):
            item = Item(f"recordings/{label}/a-rather-long-name-of-a-file-{count}.csv", wave, label=label)
            result.add(item, labels[index - (count == 0)], 0.9, (index, count))
    write_report(tmp_path / "report.html", "faults:1", "", result)
    with opened(browser, tmp_path.as_uri(), "report.html", **PHONE) as page:
        weakest, strongest = (page.locator(f"h3:text('{labels[at]}') + div svg").first for at in (0, -1))
        heights = [plot.locator("polyline").evaluate("line => line.getBBox().height") for plot in (weakest, strongest)]
        assert 9.5 < heights[1] / heights[0] < 10.5
        expect(weakest.locator("text")).to_contain_text(["-5", "0", "5", "500", "step"])
        assert page.locator(".matrix").evaluate("matrix => matrix.scrollWidth <= matrix.clientWidth")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        lines = "name => { const all = new Range(); all.selectNodeContents(name); return all.getClientRects().length }"
        assert page.locator("h3").first.evaluate(lines) == page.locator(".matrix tbody th").first.evaluate(lines) == 1
