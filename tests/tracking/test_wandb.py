import json
import os
import runpy
import signal
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import wandb
import yaml
from matplotlib.figure import Figure
from wandb.proto.wandb_internal_pb2 import Record

from neuromtl.study.run_folder import RunFolder
from neuromtl.tracking import wandb as logger
from tests.paths import REPOSITORY
from tests.studies import QUICK_OVERRIDES

DASHBOARDS = REPOSITORY / "dashboards"
TRAIN = ("train", *QUICK_OVERRIDES, "stability=false", "cv.inner_folds=2", "report=false")
RIDGE = ("train", *QUICK_OVERRIDES[:4], "model=ridge", *TRAIN[-3:])
BLOCK_SIZE, HEADER_SIZE = 32768, 7
#: The command, with a SIGTERM at the start of its third epoch.
SIGTERM_SCRIPT = """
import signal
from neuromtl import cli
from neuromtl.models.networks.lightning_module import NetworkModule

def stop(self):
    if self.current_epoch == 2:
        signal.raise_signal(signal.SIGTERM)

NetworkModule.on_train_epoch_start = stop
cli.train()
"""


@pytest.fixture(autouse=True)
def no_account(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name in ("NETRC", "XDG_DATA_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    # An unwritable home directory, as in some containers.
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "file" / "home"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


def read_records(run):
    (path,) = Path(run).glob("wandb/offline-run-*/*.wandb")
    return read_log(path)


def read_log(path):
    """Return a transaction log's records by type. The file has LevelDB's log format."""
    data, offset, pending, records = path.read_bytes(), HEADER_SIZE, b"", {}
    while offset + HEADER_SIZE <= len(data):
        if (remaining := BLOCK_SIZE - offset % BLOCK_SIZE) < HEADER_SIZE:
            offset += remaining
            continue
        _, length, fragment_type = struct.unpack_from("<IHB", data, offset)
        pending += data[offset + HEADER_SIZE : offset + HEADER_SIZE + length]
        offset += HEADER_SIZE + length
        if fragment_type in (1, 4):  # FULL or LAST
            record, pending = Record.FromString(pending), b""
            kind = record.WhichOneof("record_type")
            records.setdefault(kind, []).append(getattr(record, kind))
    return records


def decode_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def get_history(records):
    return decode_items(item for step in records["history"] for item in step.item)


def get_config(records):
    return decode_items(item for record in records["config"] for item in record.update)


def read_synced_bytes(run):
    """Return all that ``wandb sync`` would read: the logs, their files and the staged artifacts."""
    paths = [*Path(run).rglob("*.wandb"), *Path(run).rglob("files/**/*"), *Path(run).rglob("staging/*")]
    return b"".join(path.name.encode() + path.read_bytes() for path in paths if path.is_file())


def read_subject_ids(run):
    return [name.encode() for name in RunFolder(Path(run)).table("subjects.tsv")["subject"]]


def test_two_jobs_are_two_finished_runs_that_name_no_subject(command):
    sweep = (*TRAIN, "-m", "model.dropout=0,0.5", "logger=wandb", "logger.model=true", "out=sweep")
    assert command(*sweep, "data_root=private/sim0-0001").count("wandb sync") == 3
    command(*sweep)
    identifiers = set()
    for job, dropout in enumerate((0, 0.5)):
        records, metrics = read_records(f"sweep/{job}"), RunFolder(Path(f"sweep/{job}")).metrics()
        identifiers.add(records["run"][0].run_id)
        assert (records["run"][0].run_group, records["run"][0].display_name) == ("sweep", f"sweep/{job}")
        assert [record.exit_code for record in records["exit"]] == [0]
        assert not records.keys() & {"output", "output_raw", "stats"}
        config = get_config(records)
        assert (config["model.dropout"], config["data.name"]) == (dropout, "simulated")
        assert (config["job"], config["swept.model.dropout"]) == (job, dropout)
        logged = get_history(records)
        assert logged["inner_score"] == metrics["inner_score"]["mean"]
        assert logged["test/asd/auroc"] == metrics["tasks"]["asd"]["auroc"]["mean"]
        assessment = metrics["assessment"]["asd"]
        assert logged["test/asd/auroc_low"] == assessment["intervals"]["auroc"]["low"]
        assert logged["baseline/asd/covariates/auroc"] == assessment["covariates"]["score"]["value"]
        assert {"test_score", "seconds/total", "curves/train_loss/mean"} <= logged.keys()
        assert {"train/loss", "train/loss_max", "epoch", "progress", "chunk/asd/auroc"} <= logged.keys()
        assert any(key.startswith("tables/edges") for key in logged)
        (model,) = (record for record in records["artifact"] if record.type == "model")
        assert {entry.path for entry in model.manifest.contents} == {"model.json", "weights.safetensors"}
    assert len(identifiers) == 2
    (group,) = json.loads(Path("sweep/sweep.json").read_text())["groups"]
    headline = get_history(read_records("sweep"))["headline/asd/auroc"]
    assert headline == group["headline"]["tasks"]["asd"]["auroc"]["mean"]
    synced = read_synced_bytes("sweep")
    assert b"region_1" in synced
    assert not [name for name in (*read_subject_ids("sweep/0"), b"private") if name in synced]


def test_subject_level_data_is_logged_only_on_request(command):
    command(*RIDGE, "out=run")
    Path("run/figures").mkdir()
    for name in ("scores", "subjects_extra"):
        Figure((1, 1)).savefig(f"run/figures/{name}.png")
    for log_subjects in (False, True):
        command(*RIDGE, "logger=wandb", f"logger.subjects={log_subjects}", "out=run")
        synced = read_synced_bytes("run")
        assert b"figures/scores" in synced
        assert (b"subjects_extra" in synced) == log_subjects
        assert {name in synced for name in read_subject_ids("run")} == {log_subjects}


def test_sigterm_in_mid_training_leaves_a_failed_run_with_its_losses_on_any_rank(tmp_path):
    keys = [*TRAIN[1:], "trainer.max_epochs=5", "logger=wandb", "out=run"]
    environment = {**os.environ, "SLURM_PROCID": "3"}
    process = subprocess.run(
        [sys.executable, "-c", SIGTERM_SCRIPT, *keys], cwd=tmp_path, env=environment, capture_output=True
    )
    assert process.returncode == 128 + signal.SIGTERM, process.stderr
    assert b"Traceback" not in process.stderr
    assert b"wandb sync" in process.stdout
    records = read_records(tmp_path / "run")
    assert [record.exit_code for record in records["exit"]] == [process.returncode]
    steps = [decode_items(step.item) for step in records["history"]]
    assert [step["epoch"] for step in steps if step.get("train/loss", 0) > 0] == [0, 1]
    assert "test_score" not in get_history(records)


def test_jobs_that_cannot_read_their_files_are_failed_runs_distinguished_without_a_path(refusal):
    table = ("data=table", "data.table=private/s7.tsv", "data.target=Age", "logger=wandb")
    assert "2 of 2 jobs failed" in refusal("train", "-m", *table, "data.files=private/a,private/b", "out=sweep")
    jobs = [read_records(f"sweep/{job}") for job in range(2)]
    assert [records["exit"][0].exit_code for records in jobs] == [1, 1]
    assert len({get_config(records)["swept.data.files"] for records in jobs}) == 2
    refusal("train", *table, "data.files=private/a")
    (unnamed,) = Path("runs").glob("failed-*")
    assert read_records(unnamed)["exit"][0].exit_code == 1
    assert b"private" not in read_synced_bytes(".")


def test_shards_are_one_run(command):
    for shard in range(2):
        printed = command(*RIDGE, "logger=wandb", "shards=2", f"shard={shard}", "out=run")
    parts = list(Path("run").glob("wandb/offline-run-*/*.wandb"))
    assert len({part.name for part in parts}) == 1
    assert all(part.parent.name in printed for part in parts)
    assert [read_log(part)["run"][0].resume for part in parts] == [True, True]


def test_a_run_that_fails_while_logging_is_finished_and_keeps_its_id(command, refusal, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(logger, "_collect_tables", raise_disk_full)
        assert "No space left" in refusal(*RIDGE, "logger=wandb", "out=run")
    assert wandb.run is None
    failed = read_records("run")
    assert failed["exit"][0].exit_code == 1
    Path("run/wandb").rename("first")
    command(*RIDGE, "logger=wandb", "out=run")
    assert read_records("run")["run"][0].run_id == failed["run"][0].run_id


def test_a_refused_key_leaves_the_run_offline(command, monkeypatch):
    requests = []

    class UnauthorizedHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_error(401)

    with HTTPServer(("127.0.0.1", 0), UnauthorizedHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        printed = command(*RIDGE, "logger=wandb", "out=run")
        server.shutdown()
    assert requests
    assert "W&B refused the run" in printed
    assert read_records("run")["exit"][0].exit_code == 0


def test_the_shipped_sweep_and_dashboard_use_what_is_logged(command):
    sweep = yaml.safe_load((DASHBOARDS / "sweep.yaml").read_text())
    fixed = [argument for argument in sweep["command"] if not argument.startswith("$")]
    sampled = [f"{key}={distribution['max']}" for key, distribution in sweep["parameters"].items()]
    command(*TRAIN, *fixed, *sampled, "report=true", "out=run")
    logged = get_history(read_records("run"))
    assert sweep["metric"] == {"name": "inner_score", "goal": "maximize"}
    sections = runpy.run_path(str(DASHBOARDS / "workspace.py"))["sections"]()
    serialized = "".join(section._to_model().model_dump_json() for section in sections)
    live_keys = ("progress", "train/loss_min", "chunk/number")
    for key in (*live_keys, "inner_score", "test_score", "curves/train_loss/max", "figures/scores", "tables/edges"):
        assert key in serialized
        assert any(name.startswith(key) for name in logged)
