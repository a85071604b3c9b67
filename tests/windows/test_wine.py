"""A short part of the tests for Windows, under Wine."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

from perdure import system
from support import needs

INSTALLED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "perdure/windows/installed.toml")
SHORT_PART = [
    "tests/cli/test_demo.py::test_batch_killed_halfway_repeats_no_finished_call_and_the_story_fits_a_screen",
    "tests/windows/test_windows.py::test_lock_names_its_holder_and_a_closed_store_leaves_no_log",
    "tests/windows/test_windows.py::test_a_folder_is_synced_as_a_file_is",
    "tests/windows/test_windows.py::test_channel_says_nothing_to_one_without_the_key",
    "tests/windows/test_windows.py::test_abort_ends_all_that_a_command_started",
    "tests/windows/test_windows.py::test_background_child_outlives_its_call",
    "tests/windows/test_windows.py::test_file_tools_change_and_find_files_and_stay_in_their_root",
]


def public_names(module):
    body = ast.parse(Path(system.__file__).with_name(module).read_text("utf-8")).body
    names = [getattr(node, "name", "_") for node in body]
    names += [getattr(node.targets[0], "id", "_") for node in body if isinstance(node, ast.Assign)]
    return {name for name in names if not name.startswith("_")}


def test_both_systems_have_the_same_names():
    assert public_names("windows.py") == public_names("posix.py") >= {"listen", "Group", "read_at"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.timeout(400)
def test_demo_lock_channel_and_tools_work_on_windows():
    needs(INSTALLED.exists() and Path("/usr/lib/wine/wine64").exists(), "Wine (see `tests/windows/run --install`)")
    command = [Path(__file__).with_name("run"), "--timeout=300", *SHORT_PART]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0 and f"{len(SHORT_PART)} passed" in done.stdout, done.stdout + done.stderr
