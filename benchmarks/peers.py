"""The servers that convserve is compared with, written as their own guides suggest.

    python peers.py mosec|mosec-tuned|fastapi|litserve BUNDLE BATCH_SIZE --port N

All run on one thread, with logging off, and on the plain model.onnx. Only mosec-tuned borrows from convserve: it has
the rewritten graph, if there is one, and decodes a large JPEG at reduced size. In TorchServe, this file is the bare
handler.
"""

import io
import json
import sys
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
import orjson
import soundfile
from PIL import Image


class Classifier:
    def __init__(self, folder, is_tuned=False):
        manifest = json.loads(Path(folder, "manifest.json").read_text())
        self.labels, self.is_image = manifest["labels"], manifest["input"]["kind"] == "image"
        self.shape, self.is_tuned = manifest["input"]["shape"], is_tuned
        graph = "model.cpu.onnx" if is_tuned and "model.cpu.onnx" in manifest["files"] else "model.onnx"
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(Path(folder, graph), options)
        self.input = self.session.get_inputs()[0].name

    def decode(self, body):
        if self.is_image and self.shape[0] == 3:
            return self.decode_photo(Image.open(io.BytesIO(body)))
        if self.is_image:
            return np.asarray(Image.open(io.BytesIO(body)), np.float32)[None] / 255
        if body[:4] == b"RIFF":
            return soundfile.read(io.BytesIO(body), dtype="float32")[0][None]
        return np.array(orjson.loads(body), np.float32)[None]

    def decode_photo(self, photo):
        size = self.shape[2], self.shape[1]
        if self.is_tuned:
            photo.draft("RGB", size)
        resized = photo.convert("RGB").resize(size, Image.Resampling.BILINEAR)
        return np.asarray(resized, np.float32).transpose(2, 0, 1) / 255

    def answers(self, samples):
        logits = self.session.run(None, {self.input: np.array(samples)})[0]
        weights = np.exp(logits - logits.max(1, keepdims=True))
        probabilities = weights / weights.sum(1, keepdims=True)
        rows = zip((-probabilities).argsort(1)[:, :5].tolist(), probabilities.tolist(), strict=True)
        return [{self.labels[index]: row[index] for index in best} for best, row in rows]


loaded = cache(Classifier)


def handle(data, context):
    model = loaded(context.system_properties["model_dir"])
    return data and list(map(orjson.dumps, model.answers([model.decode(request["body"]) for request in data])))


if __name__ in ("__main__", "__mp_main__"):
    peer, folder, batch, port = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[5])
    if peer.startswith("mosec"):
        import mosec

        class Worker(mosec.Worker):
            def __init__(self):
                super().__init__()
                self.model = loaded(folder, peer == "mosec-tuned")
                self.deserialize = self.model.decode

            def forward(self, data):
                return self.model.answers(data) if batch > 1 else self.model.answers([data])[0]

            def serialize(self, data):
                return orjson.dumps(data)

        if __name__ == "__main__":
            server = mosec.Server()
            server.append_worker(Worker, max_batch_size=batch, max_wait_time=1)
            server.run()
    elif peer == "fastapi":
        import fastapi
        import uvicorn

        app, model = fastapi.FastAPI(), loaded(folder)

        @app.post("/inference")
        async def infer(request: fastapi.Request):
            answer = model.answers([model.decode(await request.body())])[0]
            return fastapi.Response(orjson.dumps(answer), media_type="application/json")

        uvicorn.run(app, host="127.0.0.1", port=port, access_log=False, log_level="error")
    else:
        import base64

        import litserve

        class Api(litserve.LitAPI):
            """LitServe hands its worker JSON or a form, so an image comes as base64."""

            def setup(self, device):
                self.model = loaded(folder)

            def decode_request(self, request):
                if self.model.is_image:
                    return self.model.decode(base64.b64decode(request["data"]))
                return np.array(request["data"], np.float32)[None]

            def batch(self, samples):
                return samples

            def predict(self, data):
                return self.model.answers(data) if batch > 1 else self.model.answers([data])[0]

        if __name__ == "__main__":
            api = Api(max_batch_size=batch, batch_timeout=0.001 * (batch > 1), api_path="/inference")
            server = litserve.LitServer(api, accelerator="cpu", fast_queue=True)
            server.run(host="127.0.0.1", port=port, log_level="error", generate_client_file=False)
