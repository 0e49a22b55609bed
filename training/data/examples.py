"""A few training samples for the playground. They go into a bundle only if the user asks."""

import base64
import io

import numpy as np
import orjson

from convserve.reports.pictures import as_image

from .dataset import Dataset

MOST = 12


def examples_of(data: Dataset) -> bytes:
    """Write the first sample of each class as request bodies would hold them."""
    examples = []
    for index in np.unique(data.targets, return_index=True)[1][:MOST].tolist():
        sample, label = np.ascontiguousarray(data.samples[index]), data.labels[data.targets[index]]
        if data.contract.kind == "image":
            as_image(sample).save(png := io.BytesIO(), "PNG")
            examples.append({"label": label, "png": base64.b64encode(png.getvalue()).decode()})
        elif sample.shape[1] in data.contract.lengths:
            examples.append({"label": label, "signal": sample})
    return orjson.dumps(examples, option=orjson.OPT_SERIALIZE_NUMPY)
