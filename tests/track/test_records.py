"""Run records: writing, reading, comparing and exporting them."""

import csv
import json
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from support import ROOT

from rooftune.measure import record
from rooftune.track import formats
from rooftune.track.sheets import KINDS

RECORDS = sorted((ROOT / "docs" / "records").glob("*.json"))
GEMM = ROOT / "docs" / "records" / "gemm.json"
HOSTILE = ["<script>alert(1)</script>", "=1+1", "a|b", "a\\|b", "`x` *y* [z](u) @all", "$\\frac$ 速"]


class Cells(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture
def edited(tmp_path):
    def write(change):
        document = json.loads(GEMM.read_text())
        change(document)
        (tmp_path / "edited.json").write_text(json.dumps(document))
        return tmp_path / "edited.json"

    return write


def scaled(names, factor):
    def change(document):
        for name in names:
            samples = document["results"][0]["timings"][name]["samples"]
            samples["device"] = [factor * seconds for seconds in samples["device"]]

    return change


def test_a_record_has_its_commit_and_reads_back_whole(command, repository, tmp_path):
    repository.ops(cases={"a": 3, "wrong": 4}, result="x + 1 + np.nan * (len(x) == 4) if len(x) == 4 else x + 1")
    commit = repository.commit("The subject")
    assert command("bench", "ops.py", "--json", tmp_path / "run.json")[0] == 1
    _, run = record.read(tmp_path / "run.json", KINDS)
    assert (run.code.commit, run.code.subject, run.protocol["method"]) == (commit, "The subject", 1)
    assert {"gpu", "cpu", "python", "torch", "triton", "numpy"} <= run.machine.keys()
    assert run.results[0].ratio.value == pytest.approx(2)
    assert (run.results[0].config, run.results[1].error) == ({"n": 1}, float("inf"))
    record.write(tmp_path / "again.json", "bench", run)
    assert record.read(tmp_path / "again.json", KINDS)[1] == run


def test_a_configs_values_are_stored_whole(tmp_path):
    config = {"type": np.dtype("float32"), "weights": (0.123456789, 1 / 3), "count": np.int64(3)}
    record.write(tmp_path / "run.json", "tune", record.here([config]))
    (stored,) = json.loads((tmp_path / "run.json").read_text())["results"]
    assert stored == {"type": "float32", "weights": [0.123456789, 1 / 3], "count": 3}


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        (lambda document: None, "same"),
        (scaled(["rooftune"], 1.2), "slower"),
        (scaled(["rooftune", "cuBLAS"], 1.2), "same"),  # the card ran slower
        (scaled(["cuBLAS"], 0.8), "too noisy"),
        (lambda document: document["results"][0].update(fault="it is off", timings={}), "wrong"),
    ],
)
def test_comparing_two_records(command, edited, change, verdict):
    status, out, _ = command("compare", GEMM, edited(change), "-k", "2048x2048x8192")
    assert re.search(rf"fp16:tn +{verdict}", out), out
    assert status == (verdict in ("slower", "wrong"))


def test_what_changed_between_records(command, edited):
    def change(document):
        document["machine"]["triton"] = "3.8.0"
        document["results"][0]["config"]["stages"] = 3

    out = command("compare", GEMM, edited(change))[1]
    assert all(text in out for text in ("Toolchain: triton 3.6.0 → 3.8.0", "Machine: the same", "stages 4 → 3"))


@pytest.mark.parametrize(
    ("part", "name", "cause"), [("machine", "gpu", "H200 and on other"), ("protocol", "method", "differ in method")]
)
def test_other_gpus_and_protocols_are_never_compared_in_silence(command, edited, tmp_path, part, name, cause):
    other = edited(lambda document: document[part].update({name: "other"}))
    status, _, err = command("compare", GEMM, other)
    assert (status, cause in err) == (2, True)
    assert "NOT COMPARABLE" in command("compare", GEMM, other, "--anyway")[1]
    assert command("report", GEMM, other, "--update", shutil.copy(ROOT / "README.md", tmp_path))[0] == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x.update(version=2), "version 2 needs a newer rooftune"),
        (lambda x: x.update(format="asv"), "not a rooftune record"),
        (lambda x: x.update(format="rooftune-configs"), "it holds rooftune-configs"),
        (lambda x: x.pop("machine"), "it has no 'machine'"),
        (lambda x: x["results"][3].update(error="small"), "results[3].error has the wrong kind of value"),
        (
            lambda x: x["results"][1]["timings"]["cuBLAS"]["samples"]["device"].pop(),
            "results[1] has contenders without",
        ),
        (scaled(["rooftune"], 0), "not above 0"),
    ],
)
def test_a_bad_record_is_named_with_the_cause(command, edited, change, cause):
    status, _, err = command("compare", GEMM, edited(change))
    assert (status, "edited.json" in err, cause in err) == (2, True, True), err


def test_a_record_as_windows_saves_it_and_one_cut_short(command, tmp_path):
    (tmp_path / "saved.json").write_text(GEMM.read_text(), encoding="utf-16", newline="\r\n")
    assert record.read(tmp_path / "saved.json", KINDS) == record.read(GEMM, KINDS)
    (tmp_path / "short.json").write_text(GEMM.read_text()[:5000])
    status, _, err = command("report", tmp_path / "short.json")
    assert (status, "short.json: damaged" in err) == (2, True)


@settings(max_examples=150)
@given(st.data())
def test_no_damage_to_one_value_gets_a_traceback(command, tmp_path, data):
    document = json.loads(GEMM.read_text())
    document["results"] = document["results"][:1]
    holder, key = document, data.draw(st.sampled_from(["results"] * 5 + list(document)))
    while isinstance(holder[key], dict | list) and holder[key] and data.draw(st.integers(0, 5)):
        holder = holder[key]
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
    holder[key] = data.draw(st.sampled_from([None, 0, -1, True, "x", [], {}, [None], 1e999]))
    (tmp_path / "run.json").write_text(json.dumps(document))
    assert command("report", tmp_path / "run.json", "--format", "markdown")[0] in (0, 2)
    assert command("compare", tmp_path / "run.json", GEMM, "-k", "8192:fp16:tn")[0] in (0, 1, 2)


def test_names_stay_text_in_each_form(command, edited, tmp_path):
    def change(document):
        for result, name in zip(document["results"], HOSTILE, strict=False):
            result.update(op=name, case="x", notes=[name])

    path, names = edited(change), {f"{name} x" for name in HOSTILE}
    page = Cells(MarkdownIt("gfm-like", {"linkify": False}).render(command("report", path, "--format", "markdown")[1]))
    assert names <= set(page.texts)
    assert not page.tags & {"script", "em", "a"}

    assert command("report", path, "-o", tmp_path / "run.csv")[0] == 0
    rows = list(csv.DictReader((tmp_path / "run.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert {row["case"] for row in rows[:6]} == names - {"=1+1 x"} | {"'=1+1 x"}
    recorded = json.loads(GEMM.read_text())["results"][0]["ratios"]["cuBLAS"]["value"]
    assert float(rows[0]["speed-up low"]) < float(rows[0]["speed-up"]) == pytest.approx(recorded, abs=1e-3)

    assert command("report", path, "-o", tmp_path / "run.html", "--title", HOSTILE[0])[0] == 0
    page = Cells((tmp_path / "run.html").read_text())
    assert set(HOSTILE) <= {text.strip() for text in page.texts}
    assert "script" not in page.tags


@given(
    st.text(st.characters(categories=["L", "N", "P", "S"]) | st.sampled_from("`|\\<*_ "), min_size=1).filter(str.strip)
)
def test_any_text_survives_markdown(text):
    sheet, shown = formats.Sheet([("a", "name")], [[text]], notes=[f"x{text}"]), " ".join(text.split())
    page = Cells(MarkdownIt("gfm-like", {"linkify": False}).render(formats.markdown(sheet)))
    assert shown in page.texts
    assert " ".join(f"x{text}".split()) in "".join(page.texts)


def test_the_page_needs_nothing_else_and_shows_the_losses(command, tmp_path, repository):
    repository.ops(seconds='1e-3 * config["n"]')
    assert command("tune", "ops.py", "--budget", 600, "--json", tmp_path / "tune.json")[0] == 0
    assert command("report", *RECORDS, tmp_path / "tune.json")[0] == 0
    page = (repository.root / "report.html").read_text()
    assert not re.search(r"""(src|href)="[^#]|url\([^#]|<link|@import""", page)
    texts = {text.strip() for text in Cells(page).texts}
    assert {"float16", "bfloat16", "float64", "Memory alone", "Tuning landscape", "chosen"} <= texts
    assert page.count('<i class="red"') == sum(
        x.ratio.high < 1 for path in RECORDS for x in record.read(path, KINDS)[1].results
    )


def test_the_docs_tables_are_those_of_the_records(command, tmp_path):
    pages = [ROOT / "README.md", ROOT / "docs" / "performance.md"]
    for page in pages:
        (tmp_path / page.name).write_text(re.sub(r"\| \d+\.\d+x \|\n", "| 99x |\n", page.read_text()), newline="\r\n")
    assert command("report", *RECORDS, *(word for page in pages for word in ("--update", tmp_path / page.name)))[0] == 0
    for page in pages:
        assert (tmp_path / page.name).read_bytes() == page.read_bytes().replace(b"\n", b"\r\n")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<!-- rooftune cases -->\n\nMy words.\n<!-- /rooftune -->\n", "line 1: this table needs"),
        ("\n<!-- rooftune summary nothing -->\n<!-- /rooftune -->\n", "line 2: the records have no case"),
        ("````\n```\n<!-- rooftune cases -->\n```\n````\n", "marks no table"),
        ("```x``` y\n<!--rooftune cases nothing-->\n", "line 2: the records have no case"),
    ],
)
def test_a_page_that_cannot_be_updated_is_left_as_it_was(command, tmp_path, text, cause):
    (tmp_path / "page.md").write_text(text)
    status, _, err = command("report", GEMM, "--update", tmp_path / "page.md")
    assert (status, cause in err, (tmp_path / "page.md").read_text()) == (2, True, text), err
