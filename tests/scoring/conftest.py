import numpy as np
import pyarrow.csv
import pytest

import convserve


@pytest.fixture(scope="session")
def flat_store(tmp_path_factory):
    home, values = tmp_path_factory.mktemp("flat"), np.random.default_rng(1).normal(size=(200, 12))
    columns = {f"t{step}": values[:, step] for step in range(12)} | {"label": np.where(values.mean(1) > 0, 1, -1)}
    pyarrow.csv.write_csv(pyarrow.table(columns), home / "train.csv")
    convserve.training.train(
        home / "train.csv", "flat", arch="linear", epochs=20, store=home / "store", runs=home, quiet=True
    )
    return home / "store"
