"""Reading archives and TorchServe's settings."""

import io
import json
import subprocess
import tarfile
import zipfile
from contextlib import suppress

import pytest
from convserve.handlers.hosting import unpacking
from convserve.handlers.hosting.config import ServerConfig
from convserve.handlers.hosting.properties import parse_properties
from convserve.handlers.hosting.unpacking import open_archive
from hypothesis import given
from hypothesis import strategies as st
from mars import write_mar
from support import CONVSERVE, free_ports

from convserve.errors import ConvserveError, InvalidModelError

MANIFEST = json.dumps({"model": {"modelName": "m", "handler": "h.py"}}).encode()


@pytest.fixture
def opened(tmp_path_factory):
    return lambda path: open_archive(path, tmp_path_factory.mktemp("unpacked"))


@pytest.fixture
def config(tmp_path):
    def read(properties, gpus=0):
        (tmp_path / "config.properties").write_bytes(properties.encode())
        return ServerConfig(tmp_path / "config.properties", gpus)

    return read


@pytest.fixture
def settings(tmp_path, opened, config):
    def resolve(yaml=None, properties="", workers=3, asked=None, gpus=0, **manifest):
        archive = opened(write_mar(tmp_path / "m.mar", config=yaml, **manifest))
        return config(properties, gpus).settings_for(archive, None, workers, asked or {})

    return resolve


def test_properties_are_read_as_java_reads_them():
    text = (
        "# no\\\r\n ! no\r\na = 1 \r\nb:2\nc 3\nd\\=e=\\u00e9\\t\\\\\nurl=http\\://h:1\nlist=x,\\\n    y\nempty\nend=\\"
    )
    expected = {
        "a": "1",
        "b": "2",
        "c": "3",
        "d=e": "é\t\\",
        "url": "http://h:1",
        "list": "x,y",
        "empty": "",
        "end": "",
    }
    assert parse_properties(text) == expected


@given(st.dictionaries(st.text("ab =:#\\\né", min_size=1), st.text("ab =:#\\\né").map(str.strip)))
def test_escaped_properties_come_back(properties):
    def escaped(text):
        return "".join("\\n" if letter == "\n" else letter if letter.isalpha() else f"\\{letter}" for letter in text)

    assert parse_properties("\n".join(f"{escaped(k)}={escaped(v)}" for k, v in properties.items())) == properties


@given(st.text("a=:# \\\r\nu0"))
def test_any_text_is_properties(text):
    assert len(parse_properties(text)) <= len(text.splitlines())


def test_the_call_beats_the_archive_for_batches_and_the_archive_beats_the_properties(settings):
    properties = (
        'default_response_timeout=7\njob_queue_size=9\nmodels={"m": {"1.0": {"batchSize": 2, "minWorkers": 5}}}'
    )
    plain = settings(None, "\ufeff" + properties)
    assert (plain.batch_size, plain.min_workers, plain.response_timeout, plain.job_queue_size) == (2, 5, 7, 9)
    yaml = "batchSize: 4\nminWorkers: 1\nmaxBatchDelay: 0\nresponseTimeout: 0\n"
    own = settings(yaml, properties)
    assert (own.batch_size, own.min_workers, own.max_batch_delay, own.response_timeout) == (4, 1, 0, 7)
    called = settings(yaml, properties, None, {"batchSize": "8", "minWorkers": "6"})
    assert (called.batch_size, called.min_workers, called.not_honoured) == (8, 1, [])
    assert (settings().min_workers, settings(None, properties, None).min_workers) == (3, 0)


def test_what_is_not_honoured_is_named(settings):
    found = settings("batchSize: many\nminWorkers: 999\ndeviceType: gpu\ndeviceIds: [1]\nuseJobTicket: true\nmine: 1\n")
    named = {text.split()[0].rstrip(":") for text in found.not_honoured}
    assert named == {"batchSize", "minWorkers", "deviceType", "deviceIds", "useJobTicket"}
    assert (found.batch_size, found.min_workers, found.gpus) == (1, 3, [])
    enveloped = settings("batchSize: 8\n", "service_envelope=kserve")
    assert (enveloped.batch_size, len(enveloped.not_honoured)) == (1, 1)


def test_gpus_are_chosen_by_both_files(settings):
    assert (settings(gpus=2).gpus, settings(gpus=2).min_workers) == ([0, 1], 2)
    assert settings(None, "number_of_gpu=1", gpus=4).gpus == [0]
    assert settings("deviceIds: [3, 1]\n", gpus=4).gpus == [3, 1]
    assert settings("deviceType: cpu\n", gpus=4).gpus == []


def test_which_models_load(config, monkeypatch):
    assert config("").to_load() is config("load_models=ALL").to_load() is None
    assert config("load_models=").to_load() == []
    assert config("load_models=a.mar, b=/srv/store/c.mar").to_load() == [(None, "a.mar"), ("b", "c.mar")]
    snapshot = config('model_snapshot={"models": {"m": {"2": {"marName": "x.mar", "defaultVersion": true}}}}')
    assert (snapshot.to_load(), snapshot.is_default("m", "2")) == ([("m", "x.mar")], True)
    monkeypatch.setenv("TS_SERVICE_ENVELOPE", "json")
    monkeypatch.setenv("TS_ASYNC_LOGGING", "true")
    assert (config("").envelope, config("enable_envvars_config=true").envelope) == (None, "json")
    assert config("enable_envvars_config=true").not_honoured == ["async_logging"]


@pytest.mark.parametrize(
    "line",
    [
        "load_models=https://models.example/a.mar",
        "models=[1]",
        'models={"m": {"1": 2}}',
        "service_envelope=soap",
        "number_of_gpu=-1",
        "blacklist_env_vars=(",
        "metrics_config=absent.yaml",
    ],
)
def test_bad_properties_are_named(config, line):
    with pytest.raises(ConvserveError, match=r"config\.properties"):
        config(line).to_load()


@pytest.mark.parametrize(
    ("archive", "said"),
    [
        ({"yaml": "parallelType: tp\n"}, "multi-GPU"),
        ({"yaml": "torchrun:\n  nproc-per-node: 2\n"}, "multi-GPU"),
        ({"yaml": "asyncCommunication: true\n"}, "streaming"),
        ({"yaml": "- a list\n"}, "does not map"),
        ({"yaml": "a: [\n"}, "cannot be read"),
        ({"files": {"WAR-INF/MANIFEST.json": "{}"}}, "workflow"),
        ({"runtime": "LSP"}, "only Python"),
        ({"modelVersion": "1\r\nx: y"}, "cannot go in a URL"),
        ({"configFile": "../../elsewhere.yaml"}, "leads out"),
        ({"files": {"../escaped": "x"}}, "leads out"),
        ({"files": {"/escaped": "x"}}, "leads out"),
        ({"files": {"a": "x", "a/b": "x"}}, "cannot be unpacked"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(settings, archive, said):
    with pytest.raises(InvalidModelError, match=said):
        settings(**archive)


def test_unpacking_has_limits(tmp_path, opened, monkeypatch):
    monkeypatch.setattr(unpacking, "ALWAYS_ALLOWED_BYTES", 1000)
    with pytest.raises(InvalidModelError, match="unpacks to more"):
        opened(write_mar(tmp_path / "m.mar", files={"zeros": bytes(5_000_000)}))
    monkeypatch.setattr(unpacking, "MOST_FILES", 3)
    with pytest.raises(InvalidModelError, match="more than 3 files"):
        opened(write_mar(tmp_path / "m.mar", files={"a": "", "b": ""}))


def test_the_archivers_other_formats_open_but_links_do_not(tmp_path, opened):
    def tarred(*others):
        with tarfile.open(tmp_path / "m.tar.gz", "w:gz") as archive:
            manifest = tarfile.TarInfo("m/MAR-INF/MANIFEST.json")
            manifest.size = len(MANIFEST)
            archive.addfile(manifest, io.BytesIO(MANIFEST))
            for other in others:
                archive.addfile(other)
        return tmp_path / "m.tar.gz"

    folder = opened(tarred()).folder
    assert (folder.name, opened(folder).folder, opened(folder).model["handler"]) == ("m", folder, "h.py")
    link = tarfile.TarInfo("m/link")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
    with pytest.raises(InvalidModelError, match="is a link"):
        opened(tarred(link))


@given(st.data())
def test_a_damaged_archive_is_refused_or_opens(tmp_path_factory, data):
    home, zipped = tmp_path_factory.mktemp("damaged"), io.BytesIO()
    with zipfile.ZipFile(zipped, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("MAR-INF/MANIFEST.json"), MANIFEST)
    content = bytearray(zipped.getvalue())
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    (home / "m.mar").write_bytes(content[: data.draw(st.none() | st.integers(0, len(content)))])
    (home / "out").mkdir()
    with suppress(InvalidModelError):
        assert open_archive(home / "m.mar", home / "out").model["handler"] == "h.py"


def test_no_archive_runs_without_the_flag_and_a_bad_one_stops_the_start(tmp_path):
    (tmp_path / "config.properties").write_text("model_store=.")
    (tmp_path / "bad.mar").write_text("<html>Not found</html>")
    for flags, said in [
        (["--ts-config", "config.properties"], "needs --mar"),
        (["--mar", "bad.mar"], "Cannot serve bad"),
    ]:
        command = [*CONVSERVE, "serve", *flags, "--port", str(free_ports())]
        ended = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=120)
        assert ended.returncode == 1
        assert said in ended.stderr
        assert "Traceback" not in ended.stderr
