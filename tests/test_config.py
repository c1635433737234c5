import math
from pathlib import Path

import pytest

from trainloop import TrainConfig, UsageError


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "no length"),
        ({"epochs": 0}, "train.epochs must be more than 0"),
        ({"epochs": 1.5}, "whole number"),
        ({"epochs": True}, "whole number"),
        ({"epochs": 1, "precision": "fp8"}, "one of fp32, tf32, bf16, fp16"),
        ({"epochs": 1, "clip_grad_norm": math.nan}, "more than 0"),
        ({"epochs": 1, "patience": 2}, "needs train.monitor"),
        ({"epochs": 1, "compile": "yes"}, "one of true, false, default"),
        ({"epochs": 1, "work_dir": "s3://bucket/run"}, "train.work_dir is a URL"),
    ],
)
def test_bad_settings_are_named(config, message):
    with pytest.raises(UsageError, match=message):
        TrainConfig(**config)


@pytest.mark.parametrize("folder", ["runs/2027-01-02T10:30/a", "lr:0.1/a", "./s3:/bucket"])
def test_a_folder_may_have_a_colon_in_its_name(folder):
    assert TrainConfig(epochs=1, checkpoint_dir=folder).folder == Path(folder)
