import codecs
import errno
import json
import os

import pytest
from tools.kit import caller

from perdure import App, Harness, Image, PerdureError, system
from perdure.tools import file_tools


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
async def use(root):
    async with caller(*file_tools(root, approval=False)) as use:
        yield use


def named(root, name):
    return next(tool for tool in file_tools(root) if tool.name == name)


async def test_written_file_can_be_listed_read_and_searched(use, root):
    await use("write", path="notes/bees.txt", content="one\nHoney é\n")
    assert os.listdir(root / "notes") == ["bees.txt"]
    assert (await use("list")).text == "notes/"
    assert (await use("read", path=str(root / "notes/bees.txt"))).text == "one\nHoney é\n"
    assert (await use("grep", pattern="^honey", ignore_case=True)).text == "notes/bees.txt:2:Honey é"


@pytest.mark.parametrize("path", ["../outside/kept.txt", "{outside}/kept.txt", "folder-link/kept.txt", "file-link"])
async def test_paths_that_leave_the_root_are_refused(use, root, path):
    outside = root.with_name("outside")
    outside.mkdir()
    (outside / "kept.txt").write_text("private")
    (root / "folder-link").symlink_to(outside)
    (root / "file-link").symlink_to(outside / "kept.txt")
    extras = {"grep": {"pattern": "."}, "write": {"content": "x"}, "edit": {"old": "private", "new": "x"}}
    for name in ("read", "list", "grep", "write", "edit"):
        result = await use(name, path=path.format(outside=outside), **extras.get(name, {}))
        assert result.is_error and "is outside" in result.text
    assert (await use("grep", pattern="private")).text == "[No matches.]"
    assert (outside / "kept.txt").read_text() == "private"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"a\r\nb\r\nc", b"x\r\ny\r\nz\r\nc"),
        (b"top\r\na\nb\nend\r\n", b"top\r\nx\ny\nz\nend\r\n"),
        (codecs.BOM_UTF8 + b"a\nb\n\xff\xe9", codecs.BOM_UTF8 + b"x\ny\nz\n\xff\xe9"),
        ("a\r\nb\r\n".encode("utf-16"), "x\r\ny\r\nz\r\n".encode("utf-16")),
    ],
)
async def test_edit_keeps_line_ends_other_bytes_and_permissions(use, root, before, after):
    file = root / "f"
    file.write_bytes(before)
    file.chmod(0o750)
    assert not (await use("edit", path="f", old="a\nb", new="x\ny\nz")).is_error
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (after, 0o750)


async def test_edit_needs_one_match_unless_told_otherwise(use, root):
    (root / "f").write_text("a. a. ab")
    for old, cause in [("a.", "2 times"), ("zz", "not in the file"), ("", "empty")]:
        assert cause in (await use("edit", path="f", old=old, new="x")).text
    assert (root / "f").read_text() == "a. a. ab"
    await use("edit", path="f", old="a.", new=r"\1", replace_all=True)
    assert (root / "f").read_text() == r"\1 \1 ab"


async def test_concurrent_edits_of_one_file_all_land(use, root):
    (root / "f").write_text("".join(f"<{n}>" for n in range(30)))
    (root / "alias").symlink_to("f")
    calls = [["edit", {"path": "alias" if n % 2 else "f", "old": f"<{n}>", "new": "."}] for n in range(30)]
    await (await use.chat.submit(json.dumps(calls))).wait()
    assert (root / "f").read_text() == "." * 30
    assert (root / "alias").is_symlink()


async def test_write_replaces_the_file_in_one_step(use, root):
    (root / "f").write_text("old")
    with (root / "f").open() as earlier_reader:
        await use("write", path="f", content="new")
        assert earlier_reader.read() == "old"
    assert (root / "f").read_text() == "new"


def test_interrupted_write_counts_as_done_only_if_the_file_has_its_content(root):
    reconcile = named(root, "write").reconcile
    assert reconcile(path="f", content="new") is None
    (root / "f").write_text("old")
    assert reconcile(path="f", content="new") is None
    assert "Wrote 3 bytes" in reconcile(path="f", content="old").result


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_files_saved_on_windows_read_like_clean_ones(use, root, encoding):
    (root / "f.txt").write_bytes("café\r\n\r\nend".encode(encoding))
    assert (await use("read", path="f.txt")).text == "café\n\nend"
    assert (await use("grep", pattern="^café$")).text == "f.txt:1:café"


async def test_long_files_are_read_in_pages_that_join_up(use, root):
    lines = [f"{n:099}\n" for n in range(500)]
    (root / "f").write_text("".join(lines))
    assert (await use("read", path="f")).text == "".join(lines[:400]) + "[More follows: read on with offset=401.]"
    assert (await use("read", path="f", offset=401)).text == "".join(lines[400:])
    assert "fewer than 501 lines" in (await use("read", path="f", offset=501)).text


@pytest.mark.parametrize(("length", "notice"), [(3999, ""), (4000, ""), (4005, "[5 more characters")])
async def test_long_lines_are_cut_and_still_count_as_one(use, root, length, notice):
    (root / "f").write_text("x" * length + "\nnext\n")
    first, second = (await use("read", path="f")).text.splitlines()
    assert (first.lstrip("x")[:18], second) == (notice, "next")


async def test_images_are_read_as_images_and_other_things_are_refused(use, root):
    (root / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n\0")
    (root / "blob").write_bytes(b"\0\1")
    os.mkfifo(root / "pipe")
    assert (await use("read", path="a.png")).content == (Image(b"\x89PNG\r\n\x1a\n\0", "image/png"),)
    for path, cause in {"blob": "binary", "pipe": "not a regular file", ".": "a folder", "no": "not exist"}.items():
        assert cause in (await use("read", path=path)).text
    assert "a folder" in (await use("write", path=".", content="x")).text


async def test_grep_filters_by_glob_skips_hidden_folders_and_is_bounded(use, root):
    for name in ("a.py", "src/b.py", "src/c.txt", ".git/d.py"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text("hit\n")
    assert (await use("grep", pattern="hit", glob="**/*.py")).text == "a.py:1:hit\nsrc/b.py:1:hit"
    assert (await use("grep", pattern="hit", path=".git")).text == ".git/d.py:1:hit"
    assert "not a regular expression" in (await use("grep", pattern="(")).text
    (root / "many").write_text("hit\n" * 300)
    assert (await use("grep", pattern="hit", path="many")).text.splitlines()[200].startswith("[Stopped at 200")


async def test_search_that_would_never_end_can_be_aborted(use, root):
    (root / "f").write_text("a" * 80 + "!")
    async with use.chat.events() as stream:
        submission = await use.start("grep", pattern="^(a+)+$")
        await anext(event async for event in stream if event.type == "tool_start")
    await submission.abort()
    assert (await submission.wait()).reason == "aborted"


def test_root_must_be_a_folder(tmp_path):
    with pytest.raises(PerdureError, match="is not a folder"):
        file_tools(tmp_path / "missing")


@pytest.mark.parametrize("name", ["s.db", "s.db-wal", "s.db-shm", "s.db-journal", "s.db.lock", "s.db.witness", "link"])
async def test_a_stores_files_are_left_alone(use, root, name):
    (root / "link").symlink_to("s.db")
    async with Harness.open(root / "s.db", App()):
        for tool, arguments in ("read", {}), ("write", {"content": "x"}), ("edit", {"old": "0", "new": "1"}):
            assert "part of a Perdure store" in (await use(tool, path=name, **arguments)).text
        assert not (await use("write", path="notes.lock", content="x")).is_error


@pytest.mark.parametrize(("encoding", "word"), [("cp1252", "thé"), ("shift_jis", "お茶"), ("koi8-r", "чай")])
async def test_file_in_another_encoding_is_said_to_be_so_and_is_changed_only_by_its_name(use, root, encoding, word):
    (file := root / "menu").write_bytes(before := f"{word}\r\ntea\r\n".encode(encoding))
    assert (await use("read", path="menu")).text.startswith("[menu is not UTF-8")
    assert (await use("grep", pattern=word)).text == "[menu is not UTF-8. Search it with its `encoding`.]"
    assert (await use("grep", pattern="tea")).text == "menu:2:tea"
    assert "is not UTF-8" in (await use("edit", path="menu", old="tea", new=word)).text
    assert "is not UTF-8" in (await use("write", path="menu", content=word)).text
    assert "has no '🍵'" in (await use("edit", path="menu", old="tea", new="🍵", encoding=encoding)).text
    assert file.read_bytes() == before

    assert (await use("read", path="menu", encoding=encoding)).text == f"{word}\ntea\n"
    assert (await use("grep", pattern=word, encoding=encoding)).text == f"menu:1:{word}"
    await use("edit", path="menu", old="tea", new=word, encoding=encoding)
    assert file.read_bytes() == f"{word}\r\n{word}\r\n".encode(encoding)
    await use("write", path="menu", content=f"{word}\n", encoding=encoding)
    assert file.read_bytes() == f"{word}\r\n".encode(encoding)
    await use("write", path="menu", content=f"{word}\n", encoding="utf-8")
    assert file.read_bytes() == f"{word}\r\n".encode()


@pytest.mark.parametrize(
    ("data", "arguments", "cause"),
    [
        ("表".encode("shift_jis"), {"old": "\\"}, "could garble"),
        ("a b".encode("utf-16-le"), {"old": "a"}, "binary"),
        ("a b".encode("utf-16-le"), {"old": "a", "encoding": "utf-16"}, "not UTF-16"),
        (b"a\x87\x90", {"old": "a", "encoding": "cp932"}, "would change other parts"),
        (b"a", {"old": "a", "encoding": "base64"}, "not an encoding"),
    ],
)
async def test_edit_that_would_touch_other_characters_is_refused(use, root, data, arguments, cause):
    (root / "f").write_bytes(data)
    assert cause in (await use("edit", path="f", new="xy", **arguments)).text
    assert (root / "f").read_bytes() == data


@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("text", ["\ufeffé\r\nold\r\n", "\ufeffé\rold", '\ufeffa\r\n"b\nc"\r\nold\r\n', "\ufeffold\n"])
async def test_file_that_is_read_and_written_back_differs_only_in_what_changed(use, root, codec, text):
    (root / "f").write_bytes(text.encode(codec))
    content = (await use("read", path="f")).text.replace("old", "new")
    reconcile = named(root, "write").reconcile
    assert reconcile(path="f", content=content) is None
    written = await use("write", path="f", content=content)
    assert (root / "f").read_bytes() == text.replace("old", "new").encode(codec)
    assert reconcile(path="f", content=content).result == written.text


async def test_all_of_a_long_line_is_reached_by_following_the_notes(use, root):
    line = "".join(f"{n}é" for n in range(2500))
    (root / "f").write_text(f"first\n{line}", "utf-8")
    pieces, column = [], 1
    while column:
        piece, _, note = (await use("read", path="f", offset=2, column=column)).text.partition("[")
        pieces.append(piece)
        column = note and int(note.partition("offset=2, column=")[2].rstrip(".]\n"))
    assert "".join(pieces) == line and len(pieces) == 3
    assert "only 5 characters" in (await use("read", path="f", column=6)).text


async def test_a_change_is_reported_as_made_though_its_folder_cannot_be_synced(use, root, monkeypatch):
    def refuse(path):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(system, "sync", refuse)
    written = await use("write", path="list.txt", content="milk\n")
    edited = await use("edit", path="list.txt", old="milk", new="milk, eggs")
    assert (root / "list.txt").read_text() == "milk, eggs\n"
    assert [(each.is_error, "power cut" in each.text) for each in (written, edited)] == [(False, True)] * 2
