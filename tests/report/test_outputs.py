"""No output destroys an input or another output, and what becomes of a stream changes no verdict."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
from support.checkpoints import SAMPLES, sample
from support.reports import MINIMAL, misplaced, run_here, store, sweep

from rankproof.cli.output import Output
from rankproof.errors import UsageError

SIM = ("sweep", "--backend", "sim", "--ops", "all_reduce", "--dtypes", "int32", "--reduce", "sum")
INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00004.safetensors"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(sample("hf_sharded"), "ck")
    store(tmp_path / "good.json", MINIMAL)
    store(tmp_path / "bad.json", sweep(misplaced()))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refuses(folder, *args):
    before = contents(folder)
    result = run_here(*args)
    assert (result.status, result.stdout) == (2, "") and contents(folder) == before, result
    return result.stderr


def shell(line):
    function = f'rankproof() {{ {shlex.quote(sys.executable)} -m rankproof "$@"; }}\n'
    return subprocess.run(["bash", "-c", function + line], capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("target", [f"ck/{SHARD}", f"ck/{INDEX}", "dcp/.metadata", "dcp/__0_0.distcp"])
def test_no_output_replaces_a_file_of_another_checkpoint(tmp_path, target):
    shutil.copytree(sample("dcp_even"), "dcp")
    assert "checkpoint" in refuses(tmp_path, "merge", sample("dcp_fsdp2"), target)
    assert "checkpoint" in refuses(tmp_path, "audit", sample("dcp_fsdp2"), "--json", target)


def test_merge_takes_no_stream_and_no_output_a_folders_name(tmp_path):
    ran = shell("echo before > log; rankproof merge ck /dev/stdout >> log")
    assert (ran.returncode, (tmp_path / "log").read_text()) == (2, "before\n")
    assert "no stream" in refuses(tmp_path, "merge", "ck", "-")
    assert "names a folder" in refuses(tmp_path, "audit", "ck", "--json", "new/")


def test_an_older_pass_is_withdrawn_once_the_work_begins(tmp_path):
    output = Output("audit", json="good.json")
    assert json.loads((tmp_path / "good.json").read_text())["verdict"] == "pass"
    output.update("reading", 0, 1)
    assert json.loads((tmp_path / "good.json").read_text())["verdict"] == "inconclusive"


@pytest.mark.parametrize("command", [("audit", "ck"), ("seal", "ck"), ("merge", "ck", "out"), ("audit", f"ck/{INDEX}")])
@pytest.mark.parametrize("name", [INDEX, SHARD, "rankproof.seal.json", "new.safetensors", "new.bin.index.json"])
def test_json_neither_replaces_nor_becomes_a_file_of_the_checkpoint(tmp_path, command, name):
    assert "of the checkpoint" in refuses(tmp_path, *command, "--json", f"ck/{name}")


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize("name", [SHARD, "config.json"])
def test_a_link_to_a_file_of_the_checkpoint_is_that_file(tmp_path, link, name):
    link(tmp_path / "ck" / name, "r.json")
    assert "of the checkpoint" in refuses(tmp_path, "audit", "ck", "--json", "r.json")


def test_a_file_that_the_checkpoint_links_to_is_its_own(tmp_path):
    os.rename(f"ck/{SHARD}", "blob")
    os.symlink("../blob", f"ck/{SHARD}")
    assert SHARD in refuses(tmp_path, "audit", "ck", "--json", "blob")


@pytest.mark.parametrize(
    "name", ["dcp_rank_local", "megatron_torch_dist", "dcp_hf_sharded", "ds_zero3", "orbax_manager", "orbax_zarr3"]
)
def test_wherever_json_is_allowed_in_a_sealed_checkpoint_it_still_passes(tmp_path, name):
    folder = shutil.copytree(SAMPLES / "sound" / name, tmp_path / name)
    folder = folder / "7" if name == "orbax_manager" else folder
    assert run_here("seal", folder).status == 0
    entries = list(folder.rglob("*"))
    for file in [entry for entry in entries if entry.is_file() and entry.stat().st_size]:
        assert run_here("audit", folder, "--json", file).status == 2, file
    for place in [entry for entry in entries if entry.is_dir()]:
        assert run_here("audit", folder, "--json", place / "r.json").status in (0, 2)
    assert [run_here("audit", folder, "--json", folder / "r.json").status for _ in range(2)] == [0, 0]


def test_json_does_not_replace_another_split_of_the_file_that_is_given(tmp_path):
    first, second, _ = sorted(shutil.copytree(SAMPLES / "gguf" / "gguf_split", tmp_path / "splits").iterdir())
    assert "a file of the checkpoint" in refuses(tmp_path, "audit", first, "--json", second)


def test_a_file_url_is_protected_like_its_path(tmp_path):
    out, shard, folder = (f"file://{tmp_path}/{name}" for name in ("m.safetensors", f"ck/{SHARD}", "out"))
    (tmp_path / "out").mkdir()
    assert "the merged file" in refuses(tmp_path, "merge", "ck", out, "--json", "m.safetensors")
    assert "of the checkpoint" in refuses(tmp_path, "export", shard, "out", "--json", "ck/config.json")
    assert "written whole" in refuses(tmp_path, "export", "ck", folder, "--json", "out/r.json")


def test_json_cannot_be_the_merged_file(tmp_path):
    os.symlink("m.safetensors", "link")
    for name in ("m.safetensors", "ck/../m.safetensors", "link"):
        assert "the merged file" in refuses(tmp_path, "merge", "ck", "m.safetensors", "--json", name)


@pytest.mark.parametrize(
    ("target", "command"),
    [
        ("train.py", ("grad", "train.py")),
        ("linked", ("grad", "train.py")),
        ("linked", ("grad", "-m", "train")),
        ("helper.py", ("grad", "train.py")),
        ("good.json", ("grad", "train.py", "--config", "good.json")),
        ("good.json", ("grad", "train.py", "--data=bad.json,good.json")),
        ("linked", ("contract", "replica-mean", "train:mean")),
        ("linked", ("contract", "replica-mean", "./train.py:mean")),
        ("good.json", ("sweep", "--hostfile", "good.json")),
    ],
)
def test_json_never_replaces_a_script_a_module_or_a_file_that_they_are_given(tmp_path, target, command):
    for name in ("train.py", "helper.py"):
        (tmp_path / name).write_text("mean = sum\n")
    os.link("train.py", "linked")
    assert "would overwrite" in refuses(tmp_path, command[0], "--json", target, *command[1:])


def test_scripts_overwrite_neither_the_report_nor_the_host_file(tmp_path):
    store(tmp_path / "1-all_reduce-zeroed.py", [])
    assert "--scripts" in refuses(tmp_path, *SIM, "--scripts", "out", "--json", "out")
    assert "--scripts" in refuses(tmp_path, *SIM, "--scripts", ".", "--json", "2-gather-bit-flip.py")
    assert "host file" in refuses(tmp_path, "sweep", "--scripts", ".", "--hostfile", "1-all_reduce-zeroed.py")


@pytest.mark.parametrize("path", ["ck", "no/r.json", "good.json/r", "astray", "loop", "x" * 300, "/dev/fd/987", ""])
def test_a_bad_output_path_is_refused_before_any_work(tmp_path, path):
    os.symlink("no/r.json", "astray")
    os.symlink("loop", "loop")
    commands = [SIM, ("replay", "TOKEN"), ("audit", "ck"), ("seal", "ck"), ("merge", "ck", "out"), ("grad", "train.py")]
    for command, *rest in [*commands, ("contract", "replica-mean"), ("report", "good.json")]:
        assert "cannot write" in refuses(tmp_path, command, "--json", path, *rest)
    for flag in ("--html", "--junit"):
        assert "cannot write" in refuses(tmp_path, "report", "good.json", flag, path)


def test_two_outputs_may_share_only_a_device(tmp_path):
    assert "the file of --html" in refuses(tmp_path, "report", "good.json", "--html", "-", "--json", "/dev/stdout")
    assert run_here("report", "good.json", "--html", os.devnull, "--json", os.devnull).status == 0


@pytest.mark.parametrize("name", ["-", "/dev/stdout", "/dev/fd/3 3>&1", "job.log"])
def test_json_is_appended_to_standard_output_and_the_text_moves_to_standard_error(tmp_path, name):
    ran = shell(f"{{ echo before; rankproof report bad.json --json {name}; echo after $?; }} >> job.log")
    first, *document, last = (tmp_path / "job.log").read_text().splitlines()
    assert (first, json.loads("".join(document))["verdict"], last) == ("before", "fail", "after 1")
    assert ran.stderr.splitlines()[-1].startswith("FAIL: ")


@pytest.mark.parametrize("name", ["/dev/stderr 2>>log", "/dev/fd/5 5>>log"])
def test_json_is_appended_to_another_stream_and_the_text_stays(tmp_path, name):
    ran = shell(f"echo before > log; rankproof report good.json --json {name}")
    first, _, document = (tmp_path / "log").read_text().partition("\n")
    assert (first, json.loads(document)["verdict"]) == ("before", "pass") and "PASS: " in ran.stdout


def test_a_stream_that_leads_into_an_input_is_refused():
    assert shell(f"rankproof audit ck --json - >> ck/{INDEX}").returncode == 2
    assert run_here("audit", "ck").status == 0


def test_what_the_work_prints_stays_out_of_the_json_and_interim_reports_do_too(capfd):
    output = Output("sweep", json="-")

    def work():
        os.write(1, b"a library's chatter\n")
        output.keep(sweep(verdict="inconclusive"))
        return sweep()

    with pytest.raises(RuntimeError):  # typer.Exit
        output.run(work)
    printed = capfd.readouterr()
    assert json.loads(printed.out)["verdict"] == "pass" and "chatter" in printed.err


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (("--help",), 0),
        (("--version",), 0),
        (("sweep", "--fault", "list"), 0),
        ((*SIM, "--sizes", "140"), 0),
        (("audit", "ck", "--json", "-"), 0),
        (("contract",), 0),
        (("report", "bad.json"), 1),
        (("report", "missing.json"), 2),
        (("--no-such-flag",), 2),
    ],
    ids=lambda value: " ".join(value[:3]) if isinstance(value, tuple) else "",
)
def test_a_closed_pipe_or_a_full_device_changes_no_status(command, status):
    reader, closed = os.pipe()
    os.close(reader)
    argv = [sys.executable, "-m", "rankproof", *command]
    with open("/dev/full", "wb") as full, open(closed, "wb"):
        ran = subprocess.run(argv, stdout=full, stderr=subprocess.PIPE, text=True, timeout=120)
        assert ran.returncode == status and "Traceback" not in ran.stderr and "Exception" not in ran.stderr, ran
        assert subprocess.run(argv, stdout=closed, stderr=closed, timeout=120).returncode == status


def test_a_command_without_standard_streams_still_writes_its_report(tmp_path):
    assert shell("rankproof audit ck --json r.json <&- >&- 2>&-").returncode == 0
    assert json.loads((tmp_path / "r.json").read_text())["verdict"] == "pass"


def test_a_rank_that_writes_its_own_file_says_so(tmp_path, capsys):
    Output("sweep", json="out.json", writes=False).finish_alone(sweep(only_rank=2), 2)
    assert json.loads((tmp_path / "out.rank2.json").read_text())["only_rank"] == 2
    assert "writes out.rank2.json in place of out.json" in capsys.readouterr().err


def test_a_failure_to_write_a_script_costs_neither_the_report_nor_the_verdict(tmp_path, capsys):
    output = Output("sweep", json="r.json", scripts=tmp_path / "out")
    (tmp_path / "out").touch()
    with pytest.raises(UsageError, match="cannot write"):
        output.finish(sweep(misplaced(script="print()")))
    assert json.loads((tmp_path / "r.json").read_text())["verdict"] == "fail" and "FAIL: " in capsys.readouterr().out


def test_a_sweep_of_empty_calls_is_inconclusive():
    result = run_here(*SIM, "--sizes", "0")
    assert result.status == 3 and "INCONCLUSIVE: no byte was checked" in result.stdout
    assert run_here(*SIM, "--sizes", "0,4").status == 0


def test_contract_without_a_name_lists_the_contracts_and_their_rules():
    from rankproof.contracts.catalog import CONTRACTS

    result = run_here("contract")
    lines = {line.split()[0]: line for line in result.stdout.splitlines() if line}
    assert result.status == 0 and all(listed.rule in lines[name] for name, listed in CONTRACTS.items())


def test_a_bad_timeout_names_its_flag(tmp_path):
    assert "--timeout: 'soon'" in refuses(tmp_path, "contract", "replica-mean", "a:b", "--timeout", "soon")
    assert "--timeout: 'soon'" in refuses(tmp_path, "grad", "--timeout", "soon", "train.py")
