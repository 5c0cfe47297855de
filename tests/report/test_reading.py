import codecs
import json
import os

import pytest
from support.command import rankproof
from support.reports import MINIMAL, misplaced, run_report, store, sweep

from rankproof.errors import UsageError
from rankproof.report.reading import MAX_BYTES, read_reports


@pytest.mark.parametrize(("verdict", "status"), [("pass", 0), ("fail", 1), ("inconclusive", 3)])
def test_a_stored_verdict_becomes_the_exit_status(tmp_path, verdict, status):
    result = run_report(store(tmp_path / "r.json", MINIMAL | {"verdict": verdict}))
    assert result.status == status
    assert result.stdout.splitlines()[-1] == f"{verdict.upper()}: 3 passed, 0 failed, 1 unsupported"


def test_the_installed_command_writes_every_view_and_still_exits_1(tmp_path):
    path = store(tmp_path / "r.json", sweep(misplaced()))
    result = rankproof("report", path, "--html", tmp_path / "r.html", "--junit", tmp_path / "r.xml")
    assert (result.status, result.findings[0]["replay"]) == (1, "TOKEN")
    assert all("elements 50..99" in (tmp_path / name).read_text(encoding="utf-8") for name in ("r.html", "r.xml"))


def test_a_finding_with_only_the_fixed_fields_shows_its_case_and_token(tmp_path):
    finding = {"kind": "stale", "summary": "old", "op": "reduce", "dtype": "int8", "count": 7, "replay": "abc"}
    result = run_report(store(tmp_path / "r.json", MINIMAL | {"verdict": "fail", "findings": [finding]}))
    assert "FAIL  reduce  int8 x 7\n  stale: old\n  replay: rankproof replay abc" in result.stdout


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
    ],
)
def test_a_file_saved_on_windows_reads_like_a_clean_one(tmp_path, mark, encoding):
    document = MINIMAL | {"summary": "größe ✓"}
    text = json.dumps(document, indent=2, ensure_ascii=False).replace("\n", "\r\n") + "\r\n"
    (tmp_path / "r.json").write_bytes(mark + text.encode(encoding))
    assert read_reports(tmp_path / "r.json")[0].document == document


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_report_cut_at_any_byte_is_called_truncated(tmp_path, encoding):
    content = json.dumps(MINIMAL | {"more": ["é\n\x01", None, True, -1.5e-7, {}]}, ensure_ascii=False).encode(encoding)
    for length in range(4, len(content)):
        (tmp_path / "r.json").write_bytes(content[:length])
        with pytest.raises(UsageError, match="is truncated"):
            read_reports(tmp_path / "r.json")


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "is empty"),
        (b"\x89PNG\r\n\x1a\n\x00\xff", "is not a rankproof report"),
        (b"PASS: 10 cases passed\n", "is not a rankproof report"),
        (b"[1, 2]", "is not a rankproof report"),
        (b'{"name": "left-pad"}', 'is not a rankproof report: it lacks "schema"'),
        (b'{"schema": 1, "verdict": "pass"}', 'it lacks "counts", "findings"'),
        (b'{"schema": 2, "version": "9.1"}', "schema 2, from a newer rankproof 9.1"),
        (b'{\n"schema": 1,\n oops\n}', "in line 3"),
        (b'{"a": "\xff"}', "not UTF-8"),
        (b'{"a":' * 100 + b"1" + b"}" * 100, "nested more than 64 deep"),
        (b'{"a":' * 50_000, "nested more than 64 deep"),
        (MINIMAL | {"schema": True}, "its schema is true"),
        (MINIMAL | {"verdict": "fine"}, "$.verdict"),
        (MINIMAL | {"counts": {"passed": -1}}, "a count is negative"),
        (MINIMAL | {"findings": [{"kind": "stale"}]}, "`summary`"),
        (MINIMAL | {"findings": [{"kind": "stale", "summary": "old"}]}, "its verdict is pass, but it lists findings"),
        (MINIMAL | {"findings": [{"kind": "a", "summary": "b", "ranks": "all"}]}, "$.findings[0].ranks"),
        (MINIMAL | {"only_rank": 1, "ranks": 10**12}, "outside 0 to"),
        (MINIMAL | {"calls": 1, "bytes_checked": 10**400}, "more than 64 bits"),
        (MINIMAL | {"command": "report", "reports": []}, "a merge of no reports"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_report_exits_2_with_the_reason_and_writes_nothing(tmp_path, content, reason):
    store(tmp_path / "good.json", MINIMAL)
    (tmp_path / "bad.json").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    result = run_report(tmp_path, "--html", tmp_path / "r.html")
    assert (result.status, result.stdout) == (2, "")
    assert reason in result.stderr and "bad.json" in result.stderr and result.stderr.count("\n") == 1
    assert not (tmp_path / "r.html").exists()


def test_a_huge_file_is_refused_unread(tmp_path):
    path = store(tmp_path / "r.json", MINIMAL)
    os.truncate(path, MAX_BYTES + 1)
    assert "larger than 256 MiB" in run_report(path).stderr


def test_a_missing_file_and_an_empty_folder_exit_2(tmp_path):
    for path, reason in ((tmp_path / "none.json", "No such file"), (tmp_path, "holds no .json file")):
        result = run_report(path)
        assert result.status == 2 and reason in result.stderr


def test_a_folder_is_searched_in_depth_and_each_file_counts_once(tmp_path):
    first = store(tmp_path / "a.json", MINIMAL)
    store(tmp_path / "host" / "B.JSON", MINIMAL)
    (tmp_path / "._a.json").write_bytes(b"\x00\x05\x16\x07")
    (tmp_path / "job.log").write_text("hello")
    assert "PASS: 2 reports: 2 passed" in run_report(tmp_path, first, tmp_path / "host" / "..").stdout


@pytest.mark.parametrize("flag", ["--html", "--junit", "--json"])
def test_an_output_never_overwrites_a_report(tmp_path, flag):
    path = store(tmp_path / "r.json", MINIMAL)
    result = run_report(tmp_path, flag, path)
    assert result.status == 2 and "would overwrite" in result.stderr
    assert json.loads(path.read_text()) == MINIMAL


def test_an_output_that_cannot_be_written_is_refused_first(tmp_path):
    path = store(tmp_path / "r.json", MINIMAL)
    assert "there is no folder" in run_report(path, "--html", tmp_path / "no" / "r.html").stderr
    assert "the file of --html" in run_report(path, "--html", tmp_path / "x", "--junit", tmp_path / "x").stderr


def test_text_in_a_report_cannot_steer_the_terminal(tmp_path):
    result = run_report(store(tmp_path / "r.json", MINIMAL | {"summary": "\x1b[2J[bold]x"}))
    assert "\\x1b[2J[bold]x" in result.stdout
