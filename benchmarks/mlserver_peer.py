"""LeNet as a custom runtime of MLServer, on the plain graph and one thread. MLServer's own Python imports this."""

import numpy as np
import onnxruntime
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Classifier(MLModel):
    async def load(self):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(self.settings.parameters.uri, options)
        return True

    async def predict(self, payload):
        logits = self.session.run(None, {"input": NumpyCodec.decode_input(payload.inputs[0])})[0]
        weights = np.exp(logits - logits.max(1, keepdims=True))
        probabilities = NumpyCodec.encode_output("probabilities", weights / weights.sum(1, keepdims=True))
        return InferenceResponse(model_name=self.name, outputs=[probabilities])
