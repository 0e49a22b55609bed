"""The servers that convserve is compared with, written as their own guides suggest.

Run as a script, this is the mosec server: peers.py BUNDLE BATCH_SIZE --port N
"""

import io
import json
import sys
import zipfile
from pathlib import Path

# TorchServe's image classifier, with only the transform changed. The bundle's model normalises by itself.
STOCK_HANDLER = """
from torchvision import transforms
from ts.torch_handler.image_classifier import ImageClassifier

class Digits(ImageClassifier):
    image_processing = transforms.ToTensor()
"""


def write_stock_archive(bundle: Path, path: Path) -> None:
    labels = json.loads((bundle / "manifest.json").read_text())["labels"]
    model = {"modelName": "lenet", "modelVersion": "1", "serializedFile": "model.pt", "handler": "digits.py"}
    with zipfile.ZipFile(path, "w") as archive:
        archive.write(bundle / "model.pt", "model.pt")
        archive.writestr("digits.py", STOCK_HANDLER)
        archive.writestr("index_to_name.json", json.dumps(dict(enumerate(labels))))
        archive.writestr("MAR-INF/MANIFEST.json", json.dumps({"runtime": "python", "model": model}))


if __name__ in ("__main__", "__mp_main__"):
    import mosec
    import numpy as np
    import onnxruntime
    import orjson
    from PIL import Image

    class Classifier(mosec.Worker):
        def __init__(self):
            super().__init__()
            manifest = json.loads(Path(sys.argv[1], "manifest.json").read_text())
            self.labels, self.is_image = manifest["labels"], manifest["input"]["kind"] == "image"
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            self.session = onnxruntime.InferenceSession(Path(sys.argv[1], "model.onnx"), options)

        def deserialize(self, data):
            if self.is_image:
                return np.asarray(Image.open(io.BytesIO(data)), np.float32)[None] / 255
            return np.array(orjson.loads(data), np.float32)[None]

        def forward(self, data):
            logits = self.session.run(None, {"input": np.array(data) if isinstance(data, list) else data[None]})[0]
            weights = np.exp(logits - logits.max(1, keepdims=True))
            probabilities = weights / weights.sum(1, keepdims=True)
            rows = zip((-probabilities).argsort(1)[:, :5].tolist(), probabilities.tolist(), strict=True)
            answers = [{self.labels[index]: row[index] for index in best} for best, row in rows]
            return answers if isinstance(data, list) else answers[0]

        def serialize(self, data):
            return orjson.dumps(data)

    if __name__ == "__main__":
        server = mosec.Server()
        server.append_worker(Classifier, max_batch_size=int(sys.argv[2]), max_wait_time=1)
        server.run()
