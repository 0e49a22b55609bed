import numpy as np
import pytest
import torch
from convserve.training.learning.discriminant import Discriminant, Views


def by_the_book(x, y, ridge):
    means = np.array([x[y == target].mean(axis=0) for target in range(3)])
    residuals = x - means[y]
    weights = np.linalg.solve(residuals.T @ residuals / len(x) + ridge * np.eye(x.shape[1]), means.T)
    return weights, -0.5 * (means.T * weights).sum(axis=0)


@pytest.mark.parametrize(("count", "width"), [(60, 200), (2500, 10)], ids=["wide", "tall"])
def test_each_fold_is_answered_by_a_head_that_never_saw_it(count, width):
    random = np.random.default_rng(0)
    y, folds = np.arange(count) % 3, np.arange(count) % 4 - 1
    x = 5 + random.normal(size=(count, width)) * random.uniform(0.5, 3, width) + random.normal(size=(3, width))[y]
    discriminant = Discriminant(Views(torch.tensor(x).float(), torch.tensor(y), torch.tensor(folds)), 3)
    standard = (x - x.mean(axis=0)) / (x.std(axis=0) + 0.1 * x.std(axis=0).mean())
    logits = discriminant.out_of_fold([0.5])[0]
    for fold in range(-1, 3):
        seen = folds != fold
        weights, bias = by_the_book(standard[seen], y[seen], 0.5)
        np.testing.assert_allclose(logits[folds == fold], standard[folds == fold] @ weights + bias, atol=0.01)
    weight, bias = discriminant.linear(0.5, held_out=-1)
    np.testing.assert_allclose((torch.tensor(x).float() @ weight.T + bias)[folds == -1], logits[folds == -1], atol=0.01)
