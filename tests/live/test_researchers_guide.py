"""The page for researchers, followed on a real Slurm."""

# ruff: noqa: F811

import shlex
import time
from contextlib import closing

import yaml

from gpuplan.config.settings import Settings
from gpuplan.controller.loop import EventLoop
from gpuplan.ingest.description import read_description
from gpuplan.integrations.slurm.manager import Slurm
from gpuplan.model.snapshot import StopJob
from tests.docs.pages import blocks
from tests.live.slurm_rig import slurm, slurm_rig, ticks_until, until  # noqa: F401

GUIDE = "docs/guides/researchers.md"
# It stands in for `python train.py`.
TRAINER = """#!/bin/bash
trap 'echo saved >> progress; exit' USR1
echo started >> progress
while :; do sleep 0.2; done
"""


def test_the_guides_script_saves_when_it_is_stopped_and_then_runs_again(slurm, tmp_path):
    submit, script = blocks(GUIDE, "sh")
    home, nodes = slurm.folder / "home", [{"name": "a100", "names": ["n1", "n2"], "gpus": 8}]
    (home / "trainer.sh").write_text(TRAINER)
    (home / "train.sh").write_text(script.replace("python train.py", "bash trainer.sh"))
    config = slurm.config(tmp_path, nodes=nodes, pools=[{"manager": "slurm"}])

    def progress():
        return (home / "progress").read_text().split() if (home / "progress").exists() else []

    job = slurm.run(*shlex.split(submit.replace("-p gpu", "-p planned")), user="alice").split()[-1]
    with closing(EventLoop(config)) as loop:
        ticks_until(loop, progress)
        until(lambda: slurm.start_counts()[job])
        manager = Slurm(Settings.load(config))
        [attempt] = manager.observe(time.time()).running
        assert (attempt.job.kind, attempt.job.checkpointable) == ("training", True)
        assert not manager.apply([StopJob(job)])
        ticks_until(loop, lambda: len(progress()) == 3)
    assert progress() == ["started", "saved", "started"]


def test_the_guides_annotation_is_a_valid_description():
    annotations = yaml.safe_load(blocks(GUIDE, "yaml")[0])["metadata"]["annotations"]
    said, _, fault = read_description(annotations["gpuplan/job"])
    assert (said["checkpointable"], fault) == (True, None)
