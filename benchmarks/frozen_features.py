"""The usual baseline for photos: logistic regression on a frozen MobileNetV3's features, with nothing of convserve."""

from pathlib import Path

import timm
import torch
from torch.nn import functional
from torchvision import datasets, transforms

BACKBONE = "mobilenetv3_large_100.ra_in1k"
PENALTIES = (1, 10, 100, 1000)


def accuracy(data: Path) -> float:
    """Pictures are stretched to 224x224. Every fifth training picture is held out to choose the penalty."""
    model = timm.create_model(BACKBONE, pretrained=True, num_classes=0).eval()
    normalise = transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    prepare = transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor(), normalise])

    @torch.no_grad()
    def features(split: str) -> tuple[torch.Tensor, torch.Tensor]:
        folder = datasets.ImageFolder(data / split, prepare)
        return torch.cat([model(x) for x, _ in torch.utils.data.DataLoader(folder, 8)]), torch.tensor(folder.targets)

    (x, y), (test_x, test_y) = features("train"), features("test")
    std, mean = torch.std_mean(x, 0)
    x, test_x = ((values - mean) / (std + 1e-6) for values in (x, test_x))
    held = torch.arange(len(x)) % 5 == 0
    penalty = min(
        PENALTIES, key=lambda each: functional.cross_entropy(fitted(x[~held], y[~held], each)(x[held]), y[held])
    )
    return float((fitted(x, y, penalty)(test_x).argmax(1) == test_y).float().mean())


def fitted(x: torch.Tensor, y: torch.Tensor, penalty: float) -> torch.nn.Linear:
    torch.manual_seed(0)
    head = torch.nn.Linear(x.shape[1], int(y.max()) + 1)
    optimiser = torch.optim.LBFGS(head.parameters(), max_iter=300, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        total = functional.cross_entropy(head(x), y, reduction="sum") + penalty * head.weight.square().sum() / 2
        total.backward()
        return total

    optimiser.step(loss)
    return head
