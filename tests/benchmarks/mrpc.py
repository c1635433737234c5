"""Training BERT-base on MRPC, against accelerate's example and, on a GPU, the other peers.

MRPC_DIR=... python tests/benchmarks/mrpc.py [--pairs 3668] [--rounds 3] [--gpu]
"""

import argparse
import os
import sys
from functools import partial

import loops
import torch
from harness import ROOT, interleave, report

from trainloop.cli import recipe
from trainloop.cli.build import build_trainer

sys.path.insert(0, str(ROOT / "recipes"))
import mrpc_bert

MODEL = "google-bert/bert-base-cased"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=3668)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gpu", action="store_true", help="bf16, with compiled variants too")
    options = parser.parse_args()
    # On a GPU the first epoch compiles and warms up, and the second is timed.
    epochs, steps = 1 + options.gpu, -(-options.pairs // 16)
    skip = steps * options.gpu

    def ours(*changes):
        changes += (
            f"data.train_size={options.pairs}",
            f"train.epochs={epochs}",
            "eval_loader=null",
        )
        changes += ("train.precision=bf16",) if options.gpu else ("train.device=cpu",)
        trainer = build_trainer(recipe.load(str(ROOT / "recipes/mrpc_bert.yaml"), list(changes)))
        return steps * loops.pace(trainer.model, lambda model: trainer.fit(), skip)

    def peer(loop, gpu=None):
        padding = 8 if gpu else None  # as the example does
        data = mrpc_bert.loader(
            "train", os.getenv("MRPC_DIR"), options.pairs, MODEL, 16, False, padding
        )
        optimizer = partial(torch.optim.AdamW, lr=2e-5, fused=bool(gpu) or None)
        arguments = {
            "dataset": data.dataset,
            "collate": data.collate_fn,
            "epochs": epochs,
            "gpu": gpu,
        }
        train = partial(loop, make_optimizer=optimizer, batch_size=16, **arguments)
        return steps * loops.pace(mrpc_bert.classifier(MODEL).train(), train, skip)

    contenders = {"trainloop": ours, "control (trainloop again)": ours}
    if not options.gpu:
        contenders["accelerate"] = partial(peer, loops.accelerate)
    else:
        compiled = partial(ours, "train.compile=true", "loader.pad_to_multiple_of=16")
        contenders["trainloop, compiled"] = compiled
        for loop in (loops.accelerate, loops.lightning, loops.transformers):
            contenders |= {
                f"{loop.__name__}, {m}": partial(peer, loop, m) for m in ("eager", "compiled")
            }
    median = report(f"An epoch of {options.pairs} pairs", interleave(contenders, options.rounds))
    del median["control (trainloop again)"]
    best = [min(s for n, s in median.items() if ("trainloop" in n) == own) for own in (True, False)]
    print(f"  trainloop is {best[1] / best[0]:.2f}x as fast as the fastest peer")


if __name__ == "__main__":
    main()
