"""Train a small convolutional network with ContraMuon, to tell the direction of noisy stripes."""

import torch
from torch import Tensor, nn

from optimizers import ContraMuon

STEPS, DIRECTIONS = 100, 8


def stripes(count: int) -> tuple[Tensor, Tensor]:
    labels = torch.randint(DIRECTIONS, (count,))
    angle, position = labels.view(-1, 1, 1, 1) * torch.pi / DIRECTIONS, torch.arange(16)
    waves = (position * angle.cos() + position[:, None] * angle.sin() + 7 * torch.rand_like(angle)).sin()
    return waves + torch.randn_like(waves), labels


torch.manual_seed(0)
model = nn.Sequential(
    *(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU()),
    *(nn.Conv2d(16, 32, 3, stride=2), nn.BatchNorm2d(32), nn.ReLU()),
    *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, DIRECTIONS)),
)
optimizer = ContraMuon(model, lr=0.05, adamw_lr=0.02, contra=0.5)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
print(optimizer)

for _ in range(STEPS):
    images, labels = stripes(64)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
    scheduler.step()

images, labels = stripes(1000)
print(f"accuracy: {(model.eval()(images).argmax(1) == labels).float().mean():.3f}")
