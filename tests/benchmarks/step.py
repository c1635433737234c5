"""What a framework adds to each step of a tiny model, on one thread.

python tests/benchmarks/step.py
"""

from functools import partial

import loops
import torch
import torch.nn.functional as F
from harness import interleave, report
from torch import nn

from trainloop import SeededLoader, TrainConfig, Trainer

OPTIMIZER = partial(torch.optim.AdamW, lr=1e-3)
# Many short rounds, so that a busy moment of the machine spoils few of them.
STEPS, ROUNDS = 300, 21


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4))

    def forward(self, x, labels=None):
        logits = self.layers(x)
        return logits if labels is None else {"loss": F.cross_entropy(logits, labels)}


def trainloop(model, make_optimizer, dataset, batch_size, unpack=None):
    config = TrainConfig(epochs=1, device="cpu")
    loader = SeededLoader(dataset, batch_size)
    Trainer(model, make_optimizer, loader, config, loss_fn=F.cross_entropy).fit()


def compare(title, names, dataset, batch_size, **options):
    known = {"trainloop": trainloop, "control (bare again)": loops.bare, **vars(loops)}
    common = {"make_optimizer": OPTIMIZER, "dataset": dataset, "batch_size": batch_size, **options}
    contenders = {n: lambda n=n: loops.pace(Tiny(), partial(known[n], **common), 20) for n in names}
    return report(title, interleave(contenders, ROUNDS), "µs", 1e6)


def print_added(step):
    added = {name: seconds - step["bare"] for name, seconds in step.items()}
    print(f"  trainloop adds {added['trainloop'] / added['accelerate']:.2f}x what accelerate adds")


def main():
    torch.set_num_threads(1)
    x, y = torch.randn(256 * STEPS, 32), torch.randint(4, (256 * STEPS,))
    samples = [{"x": x[i], "labels": y[i]} for i in range(32 * STEPS)]
    names = ["bare", "control (bare again)", "trainloop", "accelerate"]
    step = compare(
        "A step on dict samples, batch 32", [*names, "lightning", "transformers"], samples, 32
    )
    print_added(step)

    # Unlike a list, a class may draw random numbers, so its batches are seeded.
    step = compare(
        "The same from a Dataset class", names, torch.utils.data.ConcatDataset([samples]), 32
    )
    print_added(step)

    dataset = torch.utils.data.TensorDataset(x, y)
    named = lambda batch: {"x": batch[0], "labels": batch[1]}  # noqa: E731
    step = compare("A step on a TensorDataset, batch 256", names, dataset, 256, unpack=named)
    print(f"  trainloop makes {step['accelerate'] / step['trainloop']:.2f}x accelerate's steps")


if __name__ == "__main__":
    main()
