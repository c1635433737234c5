"""Draws docs/killed.png from two real runs: one left alone, and one killed again and again.

python tests/benchmarks/picture.py
"""

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
from soak import soak

KILLS = 10
with tempfile.TemporaryDirectory() as scratch:
    reference, killed, starts = soak(Path(scratch), KILLS)

figure, axes = plt.subplots(figsize=(9, 3.4), layout="constrained")
for (digest, rows), name, style in (
    (reference, "uninterrupted", {"color": "#9ecae9", "linewidth": 5}),
    (killed, f"killed {KILLS} times", {"color": "#1b2a41", "linewidth": 0.9}),
):
    steps, losses = zip(*((row["step"], row["loss"]) for row in rows if "lr" in row), strict=True)
    axes.plot(steps, losses, label=f"{name}, digest {digest}", **style)
resumes = sorted(set(starts) - {0})
axes.plot(
    resumes, [losses[step - 1] + 0.2 for step in resumes], "v", color="#d1495b", label="resumed"
)
axes.set(xlabel="step", ylabel="training loss")
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False)
figure.savefig(Path(__file__).parents[2] / "docs/killed.png", dpi=130)
