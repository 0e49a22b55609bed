import csv
import gzip
import io
import json
import os
import pty
import shutil
import signal
import subprocess
import tarfile
import zipfile
from contextlib import suppress

import numpy as np
import psutil
import pyarrow
import pyarrow.parquet
import pytest
from support import CONVSERVE, SAMPLES, best, encoded, eventually, republish, rows_of, sample_digits

import convserve
from convserve import ConvserveError, InputError
from convserve.scoring import journal
from convserve.scoring.journal import Journal

IDX = SAMPLES / "train-images-idx3-ubyte.gz"


@pytest.fixture(scope="module")
def pixels():
    return np.array([item.value for item in sample_digits()])[::8][:600]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, pixels):
    root = tmp_path_factory.mktemp("photos")
    for index, digit in enumerate(pixels):
        (root / str(index // 100)).mkdir(exist_ok=True)
        (root / f"{index // 100}/{index:03}.png").write_bytes(encoded(digit))
    (root / ".DS_Store").write_bytes(b"\0")
    return root


@pytest.fixture(scope="module")
def expected(folder, store, tmp_path_factory):
    output = tmp_path_factory.mktemp("expected") / "scores.csv"
    convserve.score("digits", folder, output, store=store, workers=2)
    return output


def test_a_folder_gives_a_row_per_file_with_the_answers_of_predict(expected, folder, digits):
    rows = rows_of(expected)
    assert list(rows[0]) == ["id", "label", "probability", "model_version", "error", "unfamiliar"]
    assert [row["id"] for row in rows] == [f"{index // 100}/{index:03}.png" for index in range(600)]
    for row in rows[::20]:
        answer = digits.predict(folder / row["id"])
        assert (row["label"], row["model_version"], row["error"]) == (best(answer), "1", "")
        assert float(row["probability"]) == pytest.approx(answer[row["label"]], abs=1e-5)


def pack(form, folder, pixels, home):
    if form in ("zip", "tar", "gztar", "xztar"):
        return shutil.make_archive(home / "photos", form, folder / "0")
    files = [encoded(digit) for digit in pixels]
    if form in ("glob", "uri"):
        return f"{folder}/**/0??.png" if form == "glob" else f"{folder.as_uri()}/**/0/*.png"
    if form == "idx":
        path = home / "t10k-images-idx3-ubyte.gz"
        path.write_bytes(gzip.compress(b"\0\0\x08\x03" + np.array(pixels.shape, ">u4").tobytes() + pixels.tobytes()))
        return home
    path = home / f"digits.{form.partition('-')[0]}"
    if form.startswith("parquet"):
        cells = files if form == "parquet" else [{"bytes": file, "path": "x.png"} for file in files]
        pyarrow.parquet.write_table(pyarrow.table({"image": cells, "label": [1] * len(files)}), path)
    elif form == "csv":
        np.savetxt(path, pixels.reshape(len(pixels), -1), "%d", ",")
    else:
        np.save(path, pixels) if form == "npy" else np.savez_compressed(path, x=pixels, y=np.zeros(len(pixels)))
    return path


@pytest.mark.parametrize(
    "form", ["zip", "tar", "gztar", "xztar", "glob", "uri", "idx", "npy", "npz", "csv", "parquet", "parquet-struct"]
)
def test_every_form_of_the_same_images_gives_the_same_answers(form, folder, pixels, expected, store, tmp_path):
    (tmp_path / "in").mkdir()
    source, wanted = pack(form, folder, pixels[:100], tmp_path / "in"), rows_of(expected)[:100]
    convserve.score("digits", source, tmp_path / "out.csv", store=store, workers=1)
    rows = rows_of(tmp_path / "out.csv")
    if form == "zip":  # its members come in the order of the directory
        rows.sort(key=lambda row: row["id"])
    assert len({row["id"] for row in rows}) == len(rows)
    assert [row["label"] for row in rows] == [row["label"] for row in wanted]
    assert np.allclose(*([float(row["probability"]) for row in side] for side in (rows, wanted)), atol=1e-5)


def test_the_three_outputs_hold_the_same_rows(folder, store, tmp_path):
    source = shutil.copytree(folder / "0", tmp_path / "in")
    (source / "050.png").write_bytes(b"\x89PNG broken")
    for name in ("a.csv", "a.jsonl", "a.parquet"):
        convserve.score("digits", source, tmp_path / name, store=store, top_k=2, all_probabilities=True)
    typed = pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pylist()
    assert typed == [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()]
    as_text = [{name: "" if value is None else str(value).lower() for name, value in row.items()} for row in typed]
    assert [{name: cell.lower() for name, cell in row.items()} for row in rows_of(tmp_path / "a.csv")] == as_text
    good, bad = typed[49], typed[50]
    assert good["probability"] == good[f"p_{good['label']}"] >= good["probability_2"] == good[f"p_{good['label_2']}"]
    assert sum(good[f"p_{digit}"] for digit in range(10)) == pytest.approx(1, abs=1e-5)
    assert (bad["label"], bad["probability"], bad["model_version"]) == (None, None, "1") and "damaged" in bad["error"]


def test_errors_are_rows_and_set_the_exit_status(cli, folder, store, tmp_path):
    source = shutil.copytree(folder / "0", tmp_path / "in")
    (source / "empty.png").touch()
    (source / "gone.png").symlink_to("nowhere")
    (source / os.fsdecode(b"caf\xe9.txt")).write_text("some notes")
    command = ["score", "digits", source, "--output", "out.csv", "--store", store, "--overwrite"]
    status, out, err = cli(*command)
    assert status == 3 and "100 scored and 3 with an error" in out and "--max-errors" in err
    assert sum(bool(row["error"]) for row in rows_of(tmp_path / "out.csv")) == 3
    assert [cli(*command, "--max-errors", limit)[0] for limit in ("2", "3", "2%", "3%")] == [3, 0, 3, 0]


@pytest.mark.parametrize("form", ["tar", "gztar"])
@pytest.mark.parametrize("kept", [0.5, 0.51])
def test_an_archive_that_is_cut_short_says_so(form, kept, folder, store, tmp_path):
    path = tmp_path / os.path.basename(shutil.make_archive(tmp_path / "photos", form, folder))  # noqa: PTH119
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size) // 512 * 512])
    summary = convserve.score("digits", path, tmp_path / "out.csv", store=store, workers=1)
    assert summary.scored > 100 and "The rest of the file is not scored" in rows_of(tmp_path / "out.csv")[-1]["error"]


def test_archive_members_never_reach_the_disk_and_nesting_is_bounded(store, tmp_path, pixels):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name, content in {"../up.png": encoded(pixels[0]), "deep.zip": nested(6)}.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    convserve.score("digits", tmp_path / "a.tar", tmp_path / "out.csv", store=store)
    first, second = rows_of(tmp_path / "out.csv")
    assert first["label"] and "nested" in second["error"] and not (tmp_path.parent / "up.png").exists()


def nested(depth):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("inner.zip", nested(depth - 1) if depth else b"")
    return stream.getvalue()


@pytest.mark.parametrize(
    ("source", "output", "message"),
    [
        ("empty", "out.csv", "no files"),
        ("*.none", "out.csv", "no files"),
        ("missing", "out.csv", "No such file"),
        ("header.csv", "out.csv", "no rows"),
        ("empty.tar.gz", "out.csv", "no samples|no rows"),
        ("header.csv", "out.txt", "must end in"),
        ("header.csv", "header.csv", "replace the input"),
    ],
)
def test_a_job_that_cannot_run_leaves_nothing(source, output, message, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "header.csv").write_text("time,x,y,z\n")
    tarfile.open(tmp_path / "empty.tar.gz", "w:gz").close()
    before = sorted(tmp_path.iterdir())
    with pytest.raises(InputError, match=message):
        convserve.score("shakes", source, output, store=store, overwrite=True)
    assert sorted(tmp_path.iterdir()) == before


def test_a_finished_output_is_kept_and_is_never_input(folder, store, tmp_path):
    source = shutil.copytree(folder / "0", tmp_path / "in")
    convserve.score("digits", source, source / "out.csv", store=store)
    with pytest.raises(InputError, match="--overwrite"):
        convserve.score("digits", source, source / "out.csv", store=store)
    assert convserve.score("digits", source, source / "out.csv", store=store, overwrite=True).errors == 0


def test_text_stays_text_in_a_spreadsheet(store, tmp_path, pixels):
    notes = ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", "\t=1", " =1", "-1", "-1.5e3", "plain", 'a "b",\nc']
    table = {"id": [f"={index}" for index in range(10)], "image": list(map(encoded, pixels[:10])), "=note": notes}
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "in.parquet")
    for name in ("out.csv", "out.jsonl"):
        convserve.score("digits", tmp_path / "in.parquet", tmp_path / name, store=store, keep="=note")
    with (tmp_path / "out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["'=note"] for row in rows] == [f"'{note}" for note in notes[:6]] + notes[6:]
    assert rows[0]["id"] == "'=0"
    assert [json.loads(line)["=note"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == notes


@pytest.fixture
def interrupt(monkeypatch):
    """Runs a job that stops after its first chunk, halfway through writing the second."""

    def run(*arguments, **options):
        add = Journal.add

        def add_then_stop(self, scored):
            if self.state.chunks == 1:
                self._file.write(scored.content[:100])
                raise KeyboardInterrupt
            add(self, scored)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(journal, "SAVE_SECONDS", -1)
            patch.setattr(Journal, "add", add_then_stop)
            convserve.score(*arguments, workers=1, **options)

    return run


def test_a_resumed_job_keeps_its_version_when_the_default_moves(
    interrupt, folder, expected, own_store, tmp_path, capsys
):
    interrupt("digits", folder, tmp_path / "out.csv", store=own_store)
    assert not (tmp_path / "out.csv").exists()
    republish(own_store, "digits")
    convserve.score("digits", folder, tmp_path / "out.csv", store=own_store, workers=1)
    assert "Resuming after 256 rows, with digits:1. The default is now digits:2" in capsys.readouterr().err
    assert (tmp_path / "out.csv").read_bytes() == expected.read_bytes()
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("change", ["the input", "the model", "an option", "the engine"])
def test_a_change_is_noticed(change, interrupt, folder, own_store, tmp_path, capsys):
    source = shutil.copytree(folder, tmp_path / "in")
    interrupt("digits", source, tmp_path / "out.csv", store=own_store)
    name, options = "digits", {"an option": {"top_k": 2}, "the engine": {"format": "torchscript"}}.get(change, {})
    if change == "the input":  # with the same size and modification time
        first = source / "0/000.png"
        before = first.stat()
        first.write_bytes(bytes(before.st_size))
        os.utime(first, ns=(before.st_atime_ns, before.st_mtime_ns))
    if change == "the model":
        name = str(republish(own_store, "digits"))
    convserve.score(name, source, tmp_path / "out.csv", store=own_store, workers=1, **options)
    assert f"Starting again, since {change} changed" in capsys.readouterr().err
    rows = rows_of(tmp_path / "out.csv")
    assert len(rows) == 600 and bool(rows[0]["error"]) == (change == "the input")
    assert {row["model_version"] for row in rows} == {"2" if change == "the model" else "1"}


def test_a_killed_job_resumes_to_the_same_bytes(store, tmp_path):
    (tmp_path / "in").mkdir()
    for part in "abc":  # long enough to outlast the first save on a fast machine
        (tmp_path / "in" / part).write_bytes(gzip.decompress(IDX.read_bytes()))
    command = [
        *CONVSERVE,
        "score",
        "digits",
        tmp_path / "in",
        "--store",
        store,
        "--max-errors",
        "9",
        "--workers",
        "2",
        "--output",
    ]
    whole = subprocess.run([*command, tmp_path / "whole.parquet"], check=True, capture_output=True, text=True)
    state = tmp_path / ".out.parquet.partial/state.json"
    with subprocess.Popen([*command, tmp_path / "out.parquet"]) as job:
        eventually(lambda: state.exists() and json.loads(state.read_text())["chunks"])
        job.send_signal(signal.SIGSTOP)
        with pytest.raises(ConvserveError, match="Another job"):
            convserve.score("digits", tmp_path / "in", tmp_path / "out.parquet", store=store)
        workers = psutil.Process(job.pid).children()
        job.kill()
    assert workers and not (tmp_path / "out.parquet").exists()
    eventually(lambda: not any(w.is_running() and w.status() != psutil.STATUS_ZOMBIE for w in workers))
    resumed = subprocess.run([*command, tmp_path / "out.parquet"], check=True, capture_output=True, text=True)
    assert "Resuming after" in resumed.stderr
    assert "Mean confidence" in whole.stdout and resumed.stdout.splitlines()[1:] == whole.stdout.splitlines()[1:]
    assert (tmp_path / "out.parquet").read_bytes() == (tmp_path / "whole.parquet").read_bytes()


def test_a_terminal_gets_a_bar_with_the_rate_and_the_time_left(folder, store, tmp_path):
    ours, theirs = pty.openpty()
    command = [*CONVSERVE, "score", "digits", folder, "--store", store, "--output", tmp_path / "out.csv"]
    subprocess.run(command, stderr=theirs, check=True, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"})
    shown = os.read(ours, 100_000).decode()
    os.close(ours), os.close(theirs)
    assert "left" in shown and "a second" in shown


def test_an_input_in_the_folder_is_never_overwritten(store, tmp_path):
    (tmp_path / "a.csv").write_text("1,2,3")
    with pytest.raises(InputError, match=r"replace the input a\.csv"):
        convserve.score("digits", tmp_path, tmp_path / "a.csv", store=store, overwrite=True)


def test_pipes_and_loops_of_links_are_error_rows(store, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    assert convserve.score("digits", tmp_path, tmp_path / "out.csv", store=store).errors == 2


def test_no_damage_to_a_zip_loses_a_member_unnoticed(store, pixels, tmp_path):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for index in range(3):
            archive.writestr(f"{index}.png", encoded(pixels[index]))
    whole = stream.getvalue()
    for place in range(whole.index(b"PK\1\2"), len(whole), 2):
        (tmp_path / "a.zip").write_bytes(whole[:place] + bytes([whole[place] ^ 0xC8]) + whole[place + 1 :])
        with suppress(InputError):
            summary = convserve.score("digits", tmp_path / "a.zip", tmp_path / "a.csv", store=store, overwrite=True)
            assert summary.errors or summary.scored == 3, place
