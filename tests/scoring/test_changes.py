"""A job stops when its input changes or goes away, and only a fault of a sample becomes a row."""

import json
import os

import pytest
from support import WALKING

import convserve
from convserve import ConvserveError
from convserve.scoring.journal import Journal


@pytest.mark.parametrize("change", ["cut", "overwritten", "deleted"])
@pytest.mark.parametrize("in_a_folder", [False, True])
def test_an_input_that_changes_gives_no_output(change, in_a_folder, store, tmp_path, monkeypatch):
    (path := tmp_path / "in" / "rows.jsonl").parent.mkdir()
    line = json.dumps({"data": json.loads(WALKING.read_text())}) + "\n"
    path.write_text(line * 2000)
    monkeypatch.setattr("convserve.reading.tables.table.BLOCK_CELLS", 200)
    add = Journal.add

    def add_then_change(self, scored):
        add(self, scored)
        if self.state.chunks == 1:
            os.truncate(path, 100 * len(line)) if change == "cut" else None
            path.write_text(line.replace("1", "2") * 2000) if change == "overwritten" else None
            path.unlink() if change == "deleted" else None

    monkeypatch.setattr(Journal, "add", add_then_change)
    with pytest.raises(ConvserveError, match="changed while"):
        convserve.score("motion", path.parent if in_a_folder else path, tmp_path / "out.csv", store=store, workers=1)
    assert not (tmp_path / "out.csv").exists()
