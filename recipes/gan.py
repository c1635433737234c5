"""A GAN with two optimizers and an averaged generator, and no code for saving any of them."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import TensorDataset

from trainloop import Trainer

NOISE_SIZE = 8
CENTRES = 2 * torch.view_as_real(torch.exp(2j * math.pi * torch.arange(8) / 8))


def ring(size: int) -> TensorDataset:
    return TensorDataset(CENTRES[torch.randint(8, (size,))] + 0.1 * torch.randn(size, 2))


def mlp(outputs: int, inputs: int = NOISE_SIZE, width: int = 128) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, width),
        nn.LeakyReLU(0.2),
        nn.Linear(width, width),
        nn.LeakyReLU(0.2),
        nn.Linear(width, outputs),
    )


class GanTrainer(Trainer):
    def __init__(
        self, *args: Any, critic: nn.Module, critic_lr: float, ema_decay: float, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.critic = critic
        self.critic_optimizer = torch.optim.Adam(critic.parameters(), critic_lr, (0.5, 0.999))
        self.ema_decay = ema_decay
        self.ema = AveragedModel(self.model, multi_avg_fn=get_ema_multi_avg_fn(ema_decay))
        self.preview_noise = torch.randn(4096, NOISE_SIZE)

    def train_step(self, batches: list[Any]) -> dict[str, Tensor]:
        real = torch.cat([points for (points,) in batches])
        noise = torch.randn(len(real), NOISE_SIZE, device=self.device)
        with self.autocast():
            fake = self.model(noise)
            doubt = F.softplus(-self.critic(real).float())
            critic_loss = (doubt + F.softplus(self.critic(fake.detach()).float())).mean()
        self.backward(critic_loss)
        self.optimizer_step(self.critic_optimizer)

        with self.autocast():
            generator_loss = F.softplus(-self.critic(fake).float()).mean()
        self.backward(generator_loss)  # last, since it leaves gradients on the critic too
        self.optimizer_step()
        self.ema.update_parameters(self.model)
        return {"critic_loss": critic_loss, "generator_loss": generator_loss}

    @torch.no_grad()
    def on_epoch_end(self) -> None:
        points = self.ema(self.preview_noise.to(self.device)).cpu()
        distance, nearest = torch.cdist(points, CENTRES).min(dim=1)
        hits = nearest[distance < 0.3]
        self.log(on_target=len(hits) / len(points), blobs_found=len(hits.unique()))
        counts = torch.histogramdd(points, bins=[96, 96], range=[-3, 3, -3, 3]).hist
        self.writer.add_image("samples", (counts / 8).clamp(max=1), dataformats="HW")
