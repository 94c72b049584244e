import functools
import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import rooftune
from rooftune.cli import main
from rooftune.core import store
from rooftune.core.gpu import H100, pretend
from rooftune.core.op import registry
from rooftune.core.space import plain

X = torch.ones(100)


def declare(scale=1):
    @rooftune.op(space={"block": [1, 2, 3]}, reference=lambda x: x)
    def stored(x, *, config):
        return config["block"] * scale

    return stored


def entry_for(op, **changes):
    return replace(op.entry(rooftune.Call(X), {"block": 2}), **{"source": op.digest, **changes})


def test_a_saved_entry_is_used_at_once_and_for_its_bucket_only():
    op = declare()
    assert op(X) == 1
    store.save(entry_for(op))
    assert [op(X), op(torch.ones(128)), op(torch.ones(1000)), op(X, config={"block": 3})] == [2, 2, 1, 3]


def test_version_1_opens_whole(tmp_path):
    path = tmp_path / "configs.json"
    path.write_text(
        '{"format": "rooftune-configs", "version": 1, "entries": [{"op": "add", "problem": "float32[128]",'
        ' "gpu": "NVIDIA H200", "config": {"tile": [8, 16]}, "triton": "3.6.0", "source": "ab", "seconds": 1e-06,'
        ' "default_seconds": null, "date": "2027-01-02"}]}'
    )
    expected = store.Entry(
        "add", "float32[128]", "NVIDIA H200", {"tile": [8, 16]}, "3.6.0", "ab", 1e-6, None, "2027-01-02"
    )
    assert store.read(path) == [expected]


def test_an_entry_is_not_trusted_after_a_change():
    op = declare()
    store.save(entry_for(op, gpu="another card"))
    assert op(X) == 1
    store.save(entry_for(op, triton="3.0.0"))
    with pytest.warns(UserWarning, match=r"Triton \(then 3.0.0\) has changed"):
        assert op(X) == 1
    store.save(entry_for(op))
    with pytest.warns(UserWarning, match="its source has changed"):
        assert declare(scale=10)(X) == 10


def test_an_entry_written_with_the_true_size_is_named():
    op = declare()
    store.save(entry_for(op, problem="float32[1000]"))
    with pytest.warns(UserWarning, match=r"name the problem float32\[1024\]"):
        assert op(torch.ones(1000)) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_loads(encoding):
    op = declare()
    store.save(entry_for(op))
    store.user_file().write_text(store.user_file().read_text(), encoding=encoding, newline="\r\n")
    assert op(X) == 2


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: text[:-20], "not valid JSON"),
        (lambda text: "[]", "not a file of rooftune configs"),
        (lambda text: text.replace('"gpu"', '"card"'), "entry 1 has the unknown key 'card'"),
        (lambda text: text.replace('{"block": 2}', "2"), "wrong kind of value for 'config'"),
        (lambda text: text.replace('"block": 2', '"block": 7'), "block is 7"),
        (lambda text: text.replace('"version": 1', '"version": 9'), "needs a newer rooftune"),
    ],
)
def test_a_bad_file_gets_a_warning_with_its_name_and_calls_still_work(edit, cause):
    op = declare()
    store.save(entry_for(op))
    store.user_file().write_text(edit(store.user_file().read_text()))
    with pytest.warns(UserWarning, match=f"configs.json.*{cause}"):
        assert op(X) == 1


def test_a_damaged_file_is_kept_and_a_newer_one_is_left_alone(home):
    op = declare()
    home.mkdir()
    store.user_file().write_text('{"format": "roof')
    with pytest.warns(UserWarning, match="It is kept as"):
        assert store.save(entry_for(op))
    assert [path.read_text() for path in home.glob("*damaged*")] == ['{"format": "roof']

    newer = json.dumps({"format": store.FORMAT, "version": 2})
    store.user_file().write_text(newer)
    with pytest.warns(UserWarning, match="newer rooftune"):
        assert not store.save(entry_for(op))
    assert store.user_file().read_text() == newer


def test_a_home_that_cannot_be_written(home):
    home.write_text("a file where the folder should be")
    op = declare()
    with pytest.warns(UserWarning, match="Could not write .*configs.json"):
        store.save(entry_for(op))
    assert op(X) == 2


def test_two_processes_lose_no_entry():
    code = "import sys; from rooftune.core.store import *\nfor i in range(40): save(Entry(sys.argv[1], str(i), '', {}))"
    writers = [subprocess.Popen([sys.executable, "-c", code, name]) for name in "ab"]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert len(store.read(store.user_file())) == 80


def test_export_freeze_list_and_clear(tmp_path, capsys, monkeypatch):
    op, shared = declare(), tmp_path / "team.json"

    def command(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main(["configs", *map(str, arguments)])
        assert stopped.value.code == 0
        return capsys.readouterr().out

    store.save(entry_for(op))
    store.write(shared, [store.Entry("other", "p", "a card", {})])
    command("export", shared)
    assert [entry.op for entry in store.read(shared)] == ["other", "stored"]
    assert "{'block': 2}" in command("list")
    assert "0 removed" in command("clear", "other")
    assert "1 removed" in command("clear")
    assert op(X) == 1

    store.save(entry_for(op, config={"block": 3}))
    monkeypatch.setenv("ROOFTUNE_CONFIGS", str(shared))
    rooftune.clear_cache()
    with rooftune.tuning():
        assert [op(X), op(torch.ones(5000))] == [2, 1]
    assert len(store.read(store.user_file())) == 1


def test_a_frozen_file_serves_another_machine_with_a_warning_and_a_bad_one_is_an_error(tmp_path):
    op, shared = declare(), tmp_path / "team.json"
    try:
        store.write(shared, [entry_for(op, gpu="another card")])
        rooftune.freeze(shared)
        with pytest.warns(UserWarning, match=r"frozen, though the GPU \(then another card\)"):
            assert op(X) == 2
        store.write(shared, [entry_for(op, config={"block": 7})])
        rooftune.freeze(shared)
        with pytest.raises(rooftune.ConfigError, match=r"team\.json.*block is 7"):
            op(X)
        with pytest.raises(store.StoreError, match=r"missing\.json: No such file"):
            rooftune.freeze(tmp_path / "missing.json")
    finally:
        rooftune.freeze(None)


@pytest.mark.parametrize(
    ("name", "capability", "warps"),
    [("NVIDIA H100 PCIe", (9, 0), 2), ("NVIDIA GH200 480GB", (9, 0), 8), ("NVIDIA A100", (8, 0), 4)],
)
def test_the_nearest_shipped_table_serves_a_hopper_card(tmp_path, monkeypatch, name, capability, warps):
    op = registry["stream.copy"]
    monkeypatch.setattr(op, "folder", tmp_path)
    entries = [
        store.Entry(op.name, "float32 128", card, {"warps": n, "vectors": 1}) for card, n in (("H100", 2), ("H200", 8))
    ]
    store.write(tmp_path / "tables.json", entries)
    with pretend(replace(H100, name=name, capability=capability)):
        assert op.choose(rooftune.Call(X)).config["warps"] == warps


def test_every_shipped_entry_is_a_config_of_its_op():
    paths = {path for op in registry.values() for path in op.shipped_files if path.exists()}
    for entry in (entry for path in paths for entry in store.read(path)):
        assert entry.gpu in ("H100", "H200")
        assert registry[entry.op].space.plain(registry[entry.op].space.config(entry.config)) == entry.config


def test_a_stored_value_names_no_address():
    def choices():
        return [functools.partial(lambda n: n, n) for n in (1, 2)] + [Holder(1), Holder(2)]

    stored, later = ([plain(value) for value in values] for values in (choices(), choices()))
    assert (stored, len(set(stored))) == (later, 4)


class Holder:
    def __init__(self, n):
        self.n = n


def test_a_file_is_written_through_a_link(tmp_path):
    (tmp_path / "link.json").symlink_to(tmp_path / "real.json")
    store.write(tmp_path / "link.json", entries := [entry_for(declare())])
    assert store.read(tmp_path / "real.json") == entries
