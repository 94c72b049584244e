import json
from xml.etree import ElementTree

import pytest


def test_history_marks_the_planted_slowdown_and_bisect_names_it(command, repository, tmp_path):
    commits = []
    for number in range(1, 13):
        repository.ops(seconds=1e-3 if number < 8 else 1.02e-3, prelude=f"# {number}\n" + "(" * (number in (4, 10)))
        commits.append(repository.commit("<script>=1+1 a|b" if number == 8 else f"Number {number}"))
    state = repository.state()

    status, out, _ = command("history", "HEAD~11..", "ops.py", "--seconds", 0, "--json", tmp_path / "history.json")
    steps = json.loads((tmp_path / "history.json").read_text())["results"]
    assert [step["code"]["commit"] for step in steps] == commits
    assert [[x["verdict"] for x in step["changes"]] or bool(step["skipped"]) for step in steps] == [
        *(False, ["same"], ["same"], True, ["same"], ["same"], ["same"], ["slower"], ["same"], True, ["same"], ["same"])
    ]
    ratios = [x["ratios"]["peer"]["value"] for step in steps for x in step["results"]]
    assert ratios == pytest.approx([2] * 6 + [2 / 1.02] * 4)
    assert (status, f"Skipped {commits[3][:8]} (Number 4): ops.py: SyntaxError" in out) == (1, True)

    status, out, _ = command("bisect", f"{commits[0]}..HEAD", "ops.py", "--json", tmp_path / "bisect.json")
    assert (status, f"The first bad commit is {commits[7][:8]} (<script>=1+1 a|b)." in out) == (1, True), out
    assert f"Skipped {commits[9][:8]}" in out
    assert repository.state() == state

    assert command("report", tmp_path / "history.json", tmp_path / "bisect.json", "-o", tmp_path / "r.html")[0] == 0
    page = (tmp_path / "r.html").read_text()
    chart = ElementTree.fromstring(page[page.index("<svg") : page.index("</svg>") + 6])
    assert {"time +2.0%", "does not build", f"{commits[7][:8]} <script>=1+1 a|b: 1.96x"} <= set(chart.itertext())
    assert "<script" not in page


def test_bisect_finds_a_wrong_result_behind_a_commit_that_does_not_build(command, repository):
    commits = []
    for options in ({}, {"prelude": "("}, {"result": "x"}):
        repository.ops(**options)
        commits.append(repository.commit())
    status, out, _ = command("bisect", "HEAD~2..", "ops.py")
    assert (status, f"one of {commits[1][:8]} (A commit), {commits[2][:8]}" in out) == (1, True), out


def test_bisect_into_the_working_tree_with_nothing_to_find(command, repository):
    repository.ops()
    repository.commit()
    repository.ops(seconds=5e-4)
    status, out, _ = command("bisect", "HEAD...", "ops.py")
    assert (status, "faster" in out, "nothing to bisect" in out) == (0, True, True)


def test_a_fix_that_costs_speed_is_marked_and_a_range_may_start_on_a_branch(command, repository):
    repository.ops(seconds=9e-3)
    repository.commit()
    repository.git("switch", "--quiet", "-c", "side")
    repository.ops()
    start = repository.commit()
    repository.git("switch", "--quiet", "-")
    repository.commit("Beside the branch")
    repository.git("merge", "--quiet", "--no-edit", "side")
    for options in ({"result": "x"}, {"seconds": 3e-3}):
        repository.ops(**options)
        repository.commit()
    status, out, _ = command("history", f"{start}..", "ops.py", "--seconds", 0)
    assert (status, "Beside" in out, out.count("slower"), "+200.0%" in out) == (1, False, 1, True), out
