"""TorchServe archives for tests, and a handler that does whatever a request asks."""

import json
import zipfile

PUPPET = """
import json, os, subprocess, sys, time
from ts.metrics.dimension import Dimension
from ts.metrics.metric_type_enum import MetricTypes
from ts.utils.util import PredictionException

def handle(data, context):
    if data is None:
        time.sleep(context.model_yaml_config.get("secondsToLoad", 0))
        return None
    return [answer(row, index, len(data), context) for index, row in enumerate(data)]

def answer(row, index, batch, context):
    if context.get_request_header(index, "describe"):
        return {"madeBy": "the handler"}
    asked = row.get("body")
    if not isinstance(asked, dict):
        names = ("X-Colour", "explain")
        return {
            "fields": {name: [type(value).__name__, str(value)] for name, value in row.items()},
            "types": {name: context.get_request_header(index, name) for name in row},
            "headers": [context.get_request_header(index, name) for name in names],
        }
    time.sleep(asked.get("sleep", 0))
    if "exit" in asked:
        os._exit(asked["exit"])
    if "raise" in asked:
        raise ValueError(asked["raise"])
    if "refuse" in asked:
        raise PredictionException(*asked["refuse"])
    if "stream" in asked:
        context.cl_socket.sendall(b"a first token")
    if "status" in asked:
        context.set_response_status(asked["status"], "Chosen", index)
    for name, value in asked.get("headers", {}).items():
        context.set_response_header(index, name, value)
    if "measure" in asked:
        context.metrics.add_counter("Apples", asked["measure"], dimensions=[Dimension("Sort", "red, b:ig")])
        context.metrics.add_metric("Weight", asked["measure"], "kg", dimensions=[], metric_type=MetricTypes.HISTOGRAM)
    if "child" in asked:
        return subprocess.Popen(["sleep", "600"]).pid
    if "report" in asked:
        return {
            "pid": os.getpid(), "batch": batch, "version": context.manifest["model"]["modelVersion"],
            "id": context.get_request_id(index), "torch": "torch" in sys.modules, "folder": os.getcwd(),
            "explain": context.get_request_header(index, "explain"), "environment": list(os.environ),
            "authorization": context.get_request_header(index, "Authorization"), "n": asked["report"],
        }
    kinds = {"bytes": b"\\x00\\xff", "text": "caf\\xe9", "set": {1}, "yaml": context.model_yaml_config}
    return kinds.get(asked.get("give"), asked)
"""


def write_mar(path, handler=PUPPET, config=None, files=None, runtime="python", **model):
    """A handler of several lines is source, and any other is a stock handler's name."""
    files = dict(files or {})
    model = {"modelName": path.name.partition(".")[0], "modelVersion": "1.0", "handler": handler} | model
    if "\n" in handler:
        files["handler.py"], model["handler"] = handler, "handler.py"
    if config:
        files["model-config.yaml"], model["configFile"] = config, "model-config.yaml"
    files["MAR-INF/MANIFEST.json"] = json.dumps({"runtime": runtime, "model": model})
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path
