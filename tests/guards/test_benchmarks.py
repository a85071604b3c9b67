"""The benchmarks still run, at a tiny scale and without the peers. Their timings are not judged."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support import needs

ROOT = Path(__file__).parents[2]


def python(*arguments):
    needs(sys.platform == "linux", "Linux's /proc")
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


def test_comparison_runs_every_workload_and_writes_its_results(tmp_path):
    options = ["--systems", "perdure", "floor", "--scale", "0.01", "--repeats", "1", "--output", tmp_path]
    done = python("-m", "benchmarks.compare", *options)
    assert done.returncode == 0, done.stderr
    samples = json.loads((tmp_path / "compare.json").read_text())["samples"]
    assert list(samples) == [
        "rounds",
        "chats",
        "nested-seq",
        "nested-fan",
        "reopen",
        "rounds-unsafe",
        "rounds-http",
        "wire",
    ]
    assert all(by_system["perdure"][0]["seconds"] > 0 for by_system in samples.values())
    assert "nested-fan" in ElementTree.parse(tmp_path / "compare.svg").getroot().itertext()


def test_growth_cases_run(tmp_path):
    # `tenfold` only repeats the workloads above, and `imports` the other guards.
    cases = ["big-store", "asleep", "stream", "abort", "busy-host", "many-turns", "compaction"]
    cases += ["ag-ui", "document", "images", "year"]
    cases += ["queue", "long-task", "chat-start", "forks", "caches", "host-loop"]
    options = ["--scale", "0.001", "--repeats", "1", "--output", tmp_path]
    done = python("-m", "benchmarks.growth", "--cases", *cases, *options)
    assert done.returncode == 0, done.stderr
    lines = json.loads((tmp_path / "growth.json").read_text())["lines"]
    assert {line["what"]: line["met"] for line in lines}["100 tasks asleep: written while idle"]


def test_workloads_run_with_the_guards_stubbed_out(tmp_path):
    options = ["--workloads", "nested-fan", "reopen", "--scale", "0.01", "--seconds", "0.01", "--output", tmp_path]
    done = python("-m", "benchmarks.guards", *options)
    assert done.returncode == 0, done.stderr
    assert "| `reopen`" in done.stdout


@pytest.mark.parametrize("system", ["perdure", "floor"])
def test_runner_refuses_to_report_work_that_was_not_done(system, store):
    done = python("-m", f"benchmarks.runners.{system}", "reopen", store, "5")
    assert (done.returncode, done.stdout) == (1, "")
    assert "The work was not done" in done.stderr


@pytest.mark.parametrize("command", ["compare", "growth", "guards"])
def test_only_a_full_run_may_rewrite_the_docs(command):
    done = python("-m", f"benchmarks.{command}", "--scale", "0.5", "--write-docs")
    assert done.returncode == 2 and "at scale 1" in done.stderr


def test_rewriting_the_tables_keeps_the_rest_of_the_page(tmp_path):
    page = Path(shutil.copy(ROOT / "docs/performance.md", tmp_path))
    headings = [line for line in page.read_text().splitlines() if line.startswith("#")]
    script = f"""
from pathlib import Path
from benchmarks.report import rewrite_section
for text in ("stale", "fresh"):
    for name in ("compare", "growth"):
        rewrite_section(name, f"{{text}} {{name}} figures", Path({str(page)!r}))
"""
    assert python("-c", script).returncode == 0
    lines = page.read_text().splitlines()
    assert [line for line in lines if line.endswith(" figures")] == ["fresh compare figures", "fresh growth figures"]
    assert [line for line in lines if line.startswith("#")] == headings
