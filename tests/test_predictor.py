import json

import numpy as np
import pytest
import torch
from PIL import Image
from support import SEVEN, WALKING, assert_same, best

import convserve
from convserve.predictor import Predictor

SIGNAL = np.array(json.loads(WALKING.read_text()))


def test_every_python_input_gives_the_same_answer(digits):
    expected = digits.predict(SEVEN)
    assert best(expected) == "7" and list(expected.values()) == sorted(expected.values(), reverse=True)
    assert len(expected) == 5 and sum(digits.predict(SEVEN, top_k=10).values()) == pytest.approx(1)
    with Image.open(SEVEN) as image:
        array = np.array(image)
        inputs = [str(SEVEN), SEVEN.read_bytes(), bytearray(SEVEN.read_bytes()), image, array, torch.tensor(array)]
        for answer in [*map(digits.predict, inputs), *digits.predict(inputs), digits.predict(array.tolist())]:
            assert_same(answer, expected)


def test_large_requests_run_in_capped_batches(store):
    model = Predictor(convserve.load("motion", store).bundle, device="cpu", threads=1)
    engine, sizes = model.engine, []
    model.engine = lambda batch: sizes.append(len(batch)) or engine(batch)
    answers = model.predict([SIGNAL] + [SIGNAL * 100] * 69)
    assert sizes == [42, 28]
    assert_same(answers[0], model.predict(WALKING))


def test_a_long_log_file_gets_an_answer_per_window(store, tmp_path, log_text):
    (tmp_path / "log.csv").write_text(log_text(300, seed=1))
    answers = convserve.load("shakes", store).predict(tmp_path / "log.csv")
    assert len(answers) == 19 and set(map(best, answers[:9])) == {"rest"} and set(map(best, answers[10:])) == {"shake"}


@pytest.mark.parametrize("bad", ["no/such/file.png", None, 3, [], {}, object(), np.array(["a"])])
def test_bad_python_input_is_an_input_error(motion, bad):
    with pytest.raises(convserve.InputError):
        motion.predict(bad)


@pytest.mark.parametrize("format", ["onnx", "torchscript"])
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_never_falls_back_silently(store, format):
    with pytest.raises(convserve.ConvserveError, match="CUDA"):
        convserve.load("digits", store, device="cuda", format=format)
