import enum
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support import python

import rooftune

HEAD = "import rooftune\nimport helpers\n"
TAIL = """
op = rooftune.op(space={}, reference=abs)(lambda x, *, config: use())
before = op.digest
use()
del op.digest
print(before, op.digest)
"""
FILES = {
    "import in the body": {"main": "def use():\n from kernel import run", "kernel": "def run(): return VALUE"},
    "and through a package": {
        "main": "def use():\n import outer.first",
        "outer/__init__": "",
        "outer/first": "from . import second",
        "outer/second": "SIZE = VALUE",
    },
    "neighbour": {"main": "use = helpers.run", "helpers": "def run(): return VALUE"},
    "dict": {"main": "TABLE = {'unroll': VALUE}\ndef use(): TABLE['seen'] = 1"},
    "imported list": {"main": "from helpers import LOG\ndef use(): LOG.append(1)", "helpers": "LOG = [VALUE]"},
    "class": {"main": "def use(): helpers.C.calls += 1", "helpers": "class C:\n calls = 0\n SIZE = VALUE"},
}
DRIVER = """
import sys
for folder in sys.argv[1:]:
    sys.path.insert(0, folder)
    __import__("main")
    sys.path.remove(folder)
    for name in {"main", "helpers", "kernel", "outer", "outer.first", "outer.second"} & sys.modules.keys():
        del sys.modules[name]
"""


@pytest.fixture(scope="module")
def digests(tmp_path_factory):
    """For each kind of file and each value, the digest before the op has run and after."""
    root, folders = tmp_path_factory.mktemp("my-packages"), {}
    for kind, files in FILES.items():
        for value in "23":
            folders[kind, value] = folder = root / f"{kind} {value}"
            for name, text in ({"helpers": ""} | files | {"main": HEAD + files["main"] + TAIL}).items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / f"{name}.py").write_text(text.replace("VALUE", value))
    done = python("-c", DRIVER, *folders.values())
    assert done.returncode == 0, done.stderr
    return dict(zip(folders, map(str.split, done.stdout.splitlines()), strict=True))


@pytest.mark.parametrize("kind", FILES)
def test_an_edit_changes_the_digest_and_running_the_op_does_not(digests, kind):
    (before, after), (edited, _) = digests[kind, "2"], digests[kind, "3"]
    assert before == after != edited


@pytest.mark.parametrize(
    "source",
    [
        "class Helper:\n    def run(self): return VALUE\nuse = Helper().run",
        "table = {'a': lambda: VALUE}\ndef use(): return table['a']()",
        "sizes = (1, VALUE)\ndef use(): return sizes",
        "import functools\nuse = functools.partial(pow, VALUE)",
        "def use(*, n=VALUE): return n",
    ],
)
def test_the_digest_follows_what_the_function_uses(source):
    def digest(value):
        names = {"__name__": __name__}
        exec(source.replace("VALUE", value) + "\ndef f(x, *, config): return use()", names)
        return rooftune.op(space={}, reference=abs)(names["f"]).digest

    assert digest("2") == digest("2") != digest("3")


@dataclass
class Options:
    unroll: int


@pytest.mark.parametrize(
    "pair",
    [
        (torch.sin, torch.cos),
        (torch.nn.functional.relu, torch.nn.functional.silu),
        (np.sin, np.cos),
        (np.float32, np.float64),
        (np.int64(1), np.int64(2)),
        (np, torch),
        tuple(enum.Enum("Mode", "A B")),
        ([1], [2]),
        ({"n": 1}, {"n": 2}),
        (Options(1), Options(2)),
    ],
)
def test_ops_from_one_factory_differ_by_what_they_capture(pair):
    def make(captured):
        return rooftune.op(space={}, reference=abs)(lambda x, *, config: captured)

    assert make(pair[0]).digest == make(pair[0]).digest != make(pair[1]).digest


def test_a_captured_cache_leaves_the_digest_alone_and_the_standard_of_judgement_does_not():
    def make(**declaration):
        cache = {}
        return rooftune.op(space={}, **{"reference": abs} | declaration)(lambda x, *, config: cache.setdefault(x, x))

    used = make()
    used(1)
    assert used.digest == make().digest
    assert len({used.digest, make(tolerance=1e-7).digest, make(reference=round).digest}) == 3
