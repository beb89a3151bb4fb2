"""A detector of YOLO's shape, with random weights: 640 pixels, 8,400 boxes and 80 classes."""

import torch
import torchvision  # type: ignore[import-not-found, unused-ignore]
from torch import nn

PIXELS, CLASSES, THRESHOLD, OVERLAP, MOST = 640, 80, 0.25, 0.45, 300
STRIDES = (8, 16, 32)
CANDIDATES = 600
"""About so many boxes of a usual image pass the threshold."""


def _block(before: int, after: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(before, after, 3, stride, 1)
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, nn.SiLU())


def _stage(before: int, after: int) -> nn.Module:
    return nn.Sequential(_block(before, after, 2), _block(after, after), _block(after, after))


class Network(nn.Module):  # type: ignore[misc]
    """Gives every box [8400, 4], and its score for each class [8400, 80]."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_block(3, 16, 2), _stage(16, 32))
        self.stages = nn.ModuleList([_stage(32, 64), _stage(64, 128), _stage(128, 256)])
        self.heads = nn.ModuleList(
            nn.Sequential(_block(width, 80), _block(80, 80), nn.Conv2d(80, 4 + CLASSES, 1))
            for width in (64, 128, 256)
        )
        cells = [torch.arange(PIXELS // stride) + 0.5 for stride in STRIDES]
        centres = [
            torch.cartesian_prod(own, own).flip(1) * stride
            for own, stride in zip(cells, STRIDES, strict=True)
        ]
        reach = [
            torch.full((len(own), 1), 8.0 * stride) for own, stride in zip(centres, STRIDES, strict=True)
        ]
        self.register_buffer("centres", torch.cat(centres))
        self.register_buffer("reach", torch.cat(reach))

    def logits(self, image: torch.Tensor) -> torch.Tensor:
        features, levels = self.stem(image), []
        for stage, head in zip(self.stages, self.heads, strict=True):
            features = stage(features)
            levels.append(head(features).flatten(2))
        return torch.cat(levels, 2)[0].T

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        values = self.logits(image).sigmoid()
        distances = values[:, :4] * self.reach
        return torch.cat([self.centres - distances[:, :2], self.centres + distances[:, 2:]], 1), values[:, 4:]


def detections(boxes: torch.Tensor, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    best, labels = scores.max(1)
    passing = best > THRESHOLD
    boxes, best, labels = boxes[passing], best[passing], labels[passing]
    kept = torchvision.ops.nms(boxes.float() + labels[:, None] * 7680.0, best.float(), OVERLAP)[:MOST]
    return boxes[kept], best[kept], labels[kept]


class Detector(nn.Module):  # type: ignore[misc]
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return detections(*self.network(image))


def image_of(seed: int, device: str) -> torch.Tensor:
    """Patches of random colours, whose size and contrast differ from image to image."""
    random = torch.Generator().manual_seed(seed)
    patches, contrast = (
        int(torch.randint(8, 40, (), generator=random)),
        0.6 + 0.6 * torch.rand((), generator=random),
    )
    coarse = (contrast * torch.randn(1, 3, patches, patches, generator=random)).to(device)
    return nn.functional.interpolate(coarse, PIXELS)


def make_network(device: str) -> Network:
    torch.manual_seed(0)
    network: Network = Network().eval().requires_grad_(False).to(device)
    image, start = image_of(0, device), 0
    logits = network.logits(image)
    for head, stride in zip(network.heads, STRIDES, strict=True):
        own = logits[start : start + (PIXELS // stride) ** 2]
        start += len(own)
        head[-1].bias -= own.mean(0)
        for parameter in (head[-1].weight, head[-1].bias):
            parameter /= own.std()
    scores = torch.stack([network.logits(image_of(seed, device))[:, 4:].amax(1) for seed in range(9)])
    last = scores.topk(CANDIDATES).values[:, -1].median()
    for head in network.heads:
        head[-1].bias[4:] += torch.tensor(THRESHOLD).logit() - last
    return network
