"""Items to samples. Nothing here opens a file."""

from convserve.preprocessing.handwriting import HandwritingPreprocessor
from convserve.preprocessing.image import ImagePreprocessor
from convserve.preprocessing.preprocessor import Preprocessor
from convserve.preprocessing.signal import SignalPreprocessor
from convserve.store.contract import ImageContract, SignalContract


def preprocessor_for(contract: ImageContract | SignalContract) -> Preprocessor:
    if contract.kind == "signal":
        return SignalPreprocessor(contract)
    return HandwritingPreprocessor(contract) if contract.handwriting else ImagePreprocessor(contract)
