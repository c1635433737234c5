"""The settings that choose a device and its kernels."""

import pytest
import torch
from torch import nn

from tests.support import build, subclass
from trainloop import TrainConfig, UsageError
from trainloop.run import messages, placement
from trainloop.tracking.tracker import Roots


def putting(self):
    torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))


def test_an_operation_without_a_deterministic_kernel_is_refused_or_named_once(capsys):
    with pytest.raises(UsageError, match="put_ has no deterministic.*train.deterministic=warn"):
        build(subclass(step=putting)).fit()
    for setting, notes in (("warn", 1), (False, 0)):
        build(subclass(step=putting), deterministic=setting, checkpoint_dir=None).fit()
        assert capsys.readouterr().out.count("Note: put_ is not deterministic") == notes


def test_tf32_holds_for_the_run_alone():
    def look(self):
        assert torch.backends.cuda.matmul.allow_tf32

    before = torch.backends.cuda.matmul.fp32_precision
    assert build(subclass(step=look), precision="tf32").fit().finished
    assert torch.backends.cuda.matmul.fp32_precision == before
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize(
    ("setting", "options"), [(True, {}), ("Max-Autotune", {"mode": "max-autotune"})]
)
def test_a_mode_of_compile(setting, options, monkeypatch, capsys):
    calls = []
    monkeypatch.setattr(nn.Module, "compile", lambda self, **given: calls.append(given))
    build(compile=setting).fit()
    assert calls == [options]
    assert ("picks kernels by timing" in capsys.readouterr().out) == bool(options)


@pytest.mark.parametrize(
    ("config", "kind"),
    [({}, "cpu"), ({"deterministic": False}, "mps"), ({"device": "mps"}, "mps")],
)
def test_mps_is_picked_only_without_determinism(config, kind, monkeypatch):
    trainer = build(device="cpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    config = TrainConfig(epochs=1, **config)
    assert placement.pick_device(config).type == kind
    parts = Roots(trainer, ["loader"], lambda one: False).parts()
    notes = list(messages._notes_on_arithmetic(config, parts, kind))
    assert len(notes) == (config.device == "mps")


def test_a_model_that_a_device_map_has_spread_is_refused():
    def spread():
        model = nn.Linear(4, 3)
        model.hf_device_map = {"weight": 0, "bias": "cpu"}
        return model

    with pytest.raises(UsageError, match="model is on 0 and cpu.*device_map"):
        build(model=spread)
    offloaded = subclass(lambda self: setattr(self, "teacher", nn.Linear(4, 3, device="meta")))
    with pytest.raises(UsageError, match="teacher is on meta.*transient"):
        build(offloaded).fit()
