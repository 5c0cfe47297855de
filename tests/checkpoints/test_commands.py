from support.checkpoints import copy_of, flip, read_tensors, sample, truth, write_tensors
from support.command import rankproof

from rankproof.checkpoints.api import audit
from rankproof.progress import Progress


def test_seal_merge_and_audit_as_a_user_runs_them(tmp_path):
    folder, out = copy_of("hf_sharded", tmp_path), tmp_path / "out.safetensors"
    assert rankproof("seal", folder).status == 0
    merged = rankproof("merge", folder, out)
    assert (merged.status, merged.report["counts"]) == (0, {"passed": 39, "failed": 0, "unsupported": 0})
    assert read_tensors(out) == truth("hf_sharded")
    flip(folder / "model-00004-of-00004.safetensors", 1500)
    result = rankproof("audit", folder)
    assert (result.status, result.report["schema"], result.report["verdict"]) == (1, 1, "fail")
    assert [(found["kind"], found["tensor"]) for found in result.findings] == [("bit-flip", "lm_head.weight")]
    assert "FAIL  lm_head.weight[0:37, 0:12]  model-00004-of-00004.safetensors" in result.stdout
    assert "what to do:" in result.stdout


def test_a_folder_without_a_checkpoint_exits_2_with_one_line(tmp_path):
    result = rankproof("audit", tmp_path)
    assert (result.status, result.stdout, result.stderr.count("\n")) == (2, "", 1)


def test_a_tensors_name_cannot_steer_the_terminal(tmp_path):
    write_tensors(tmp_path / "model.safetensors", {"\x1b[2J[red]\ud800": ("F16", [1], b"\xff\xff")})
    result = rankproof("audit", tmp_path)
    assert result.status == 0
    assert "\\x1b[2J[red]\\ud800" in result.stdout


def test_the_reading_shows_its_progress_to_the_end():
    heard = []

    class Listener(Progress):
        def update(self, label, done, total):
            heard.append((label, done / total))

    audit(sample("dcp_even"), progress=Listener())
    assert heard[-1] == ("reading 18 KiB", 1)
