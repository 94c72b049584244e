import re

import torch
from support import ROOT, python

TESTS = """
import sys, numpy as np, pytest

def test_the_plugin_leaves_pytorch_unimported():
    assert "torch" not in sys.modules

@pytest.fixture
def op():
    from ops import increment
    return increment

def test_ahead(require_speed, op):
    assert require_speed(op, np.ones(3), at_least=1.9).ratio.value == pytest.approx(2)

def test_behind(require_speed, op):
    require_speed(op, case="a", peer="peer", at_least=2.1)

def test_wrong(require_speed, op):
    require_speed(op, np.ones(4), at_least=0.1)

def test_absent_peer(require_speed, op):
    import rooftune
    op.peers["absent"] = rooftune.Peer(print, needs="no_such_module")
    require_speed(op, np.ones(3), at_least=0.1)

def test_kernel(require_speed):
    require_speed("stream.add", case="2^20:fp32", at_least=0.01)
"""


def test_a_project_can_require_a_share_of_the_peers_speed(repository):
    repository.ops(result="x + 1 + (len(x) == 4)")
    repository.write("test_speed.py", TESTS)
    command = "-m", "pytest", "-p", "pytest_rooftune", "-v", "-o", f"pythonpath='{ROOT / 'tests'}' ."
    printed = python(*command).stdout
    assert dict(re.findall(r"::test_(\w+) ([A-Z]+)", printed)) == {
        "the_plugin_leaves_pytorch_unimported": "PASSED",
        "ahead": "PASSED",
        **dict.fromkeys(("behind", "wrong", "absent_peer"), "FAILED"),
        "kernel": "PASSED" if torch.cuda.is_available() else "SKIPPED",
    }
    assert "increment a: 2.00x [2.00, 2.00] of peer, below the floor of 2.1" in printed
    assert "no_such_module is not installed" in printed
    assert (
        "needs a GPU"
        in python(*command, "--rooftune-gpu", "-k", "kernel", CUDA_VISIBLE_DEVICES="").stdout.partition("FAILURES")[2]
    )
