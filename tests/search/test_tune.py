import pytest
import torch

import rooftune
from rooftune.core import store


def declare():
    @rooftune.op(space={"way": ["slow", "fast", "wrong", "raises"]}, reference=lambda x, y: y + x, mutates=("y",))
    def accumulate(x, y, *, config):
        if config["way"] == "raises":
            raise RuntimeError("out of luck")
        if config["way"] == "slow":
            for i in range(len(x)):
                y[i] += x[i]
        elif config["way"] == "fast":
            y += x

    return accumulate


def test_the_winner_is_right_and_stored_and_the_others_have_reasons():
    op, x, y = declare(), torch.ones(500), torch.ones(500)
    tuned = rooftune.tune(op, x, y, budget=20)
    assert tuned.config == {"way": "fast"}
    faults = {trial.config["way"]: trial.fault for trial in tuned.trials}
    assert "is off by" in faults["wrong"]
    assert faults["raises"] == "RuntimeError: out of luck"
    assert y.sum() == 500
    assert op.choose(rooftune.Call(x, y)) == ({"way": "fast"}, "tuned")


def test_tuning_meets_each_problem_once_and_the_data_changes_once():
    op, x, y = declare(), torch.ones(500), torch.zeros(500)
    op(x, y)
    with rooftune.tuning(budget=20):
        op(x, y)
        written = store.user_file().stat().st_mtime_ns
        op(x, y)
    assert store.user_file().stat().st_mtime_ns == written
    assert y.tolist() == [3] * 500


@pytest.mark.gpu
def test_a_built_in_op(device):
    a = torch.randn(512, 512, dtype=torch.float16)
    tuned = rooftune.tune(rooftune.matmul, a, a, budget=4)
    assert not [trial for trial in tuned.trials if trial.fault]
    assert rooftune.bench(rooftune.matmul, a, a).source == "tuned"
