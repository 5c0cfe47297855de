"""A report says when, by what command and in which job it was made."""

import json
import re
from dataclasses import replace

import pytest
from support.checkpoints import sample
from support.reports import run_here, sweep

import rankproof
from rankproof.collectives.verdict.merging import combine_transports
from rankproof.contracts.api import case_record
from rankproof.model.provenance import find_job, mask_secrets


def test_a_command_stores_its_date_command_line_and_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    run_here("contract", "replica-mean", "--json", "my report.json")
    report = json.loads((tmp_path / "my report.json").read_text())
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", report["date"])
    assert report["command_line"] == "rankproof contract replica-mean --json 'my report.json'"
    assert (report["launcher"], report["job_id"]) == ("Slurm", "41")


def test_reports_from_python_have_them_and_stay_equal(monkeypatch):
    before, record = rankproof.audit(sample("hf_sharded")), case_record("replica-mean")
    monkeypatch.setattr("sys.argv", ["train.py", "--hf-token", "abc"])
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    after = rankproof.audit(sample("hf_sharded"))
    assert (after.command_line, after.job_id) == ("train.py --hf-token '***'", "42")
    assert replace(after, date="another") == before
    assert case_record("replica-mean").digest == record.digest


@pytest.mark.parametrize("launches", [1, 2])
def test_a_report_from_a_host_files_rank_has_the_users_command_line(monkeypatch, launches):
    monkeypatch.setattr("sys.argv", ["/opt/bin/rankproof", "sweep"])
    assert combine_transports([sweep(command_line="a rank's own")] * launches).command_line == "rankproof sweep"


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("--api-key s3cret --lr 3", "--api-key *** --lr 3"),
        ("--hub_token=s3cret --lr=3", "--hub_token=*** --lr=3"),
        ("--db-password -s3cret", "--db-password ***"),
        ("--env=WANDB_API_KEY=s3cret", "--env=WANDB_API_KEY=***"),
        ("logger.clientSecret=s3cret", "logger.clientSecret=***"),
        ('{"lr":3,"token":"s3cret"}', '{"lr":3,"token":***'),
        ("s3://me:s3cret@bucket/data", "s3://***@bucket/data"),
        ("https://store/data?v=2&sig=s3cret", "https://store/data?v=2&sig=***"),
        ("--login hf_" + "s3cret" * 4, "--login ***"),
        ("--use-auth --max-tokens 512 --tokenizer gpt2 mine:mean rp1-abc", None),
    ],
)
def test_secrets_are_masked_and_nothing_else(given, stored):
    assert " ".join(mask_secrets(given.split())) == (stored or given)


@pytest.mark.parametrize(
    ("environ", "job"),
    [
        ({"SLURM_JOB_ID": "1", "TORCHELASTIC_RUN_ID": "x"}, ("Slurm", "1")),
        ({"TORCHELASTIC_RUN_ID": "x"}, ("torchrun", "x")),
        ({"TORCHELASTIC_RUN_ID": "none"}, (None, None)),
        ({"PBS_JOBID": "2.server"}, ("PBS", "2.server")),
        ({"LSB_JOBID": "3"}, ("LSF", "3")),
        ({"KUBERNETES_SERVICE_HOST": "api", "HOSTNAME": "sweep-0"}, ("Kubernetes", "sweep-0")),
        ({"JOB_ID": "4", "JOB_NAME": "of some other tool", "HOSTNAME": "laptop"}, (None, None)),
    ],
)
def test_the_job_is_named_by_its_scheduler(environ, job):
    assert find_job(environ) == job
