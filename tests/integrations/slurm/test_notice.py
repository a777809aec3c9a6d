import pytest

from gpuplan.integrations.slurm.notice import Notice, own_signal
from gpuplan.integrations.slurm.submission import options_in


@pytest.mark.parametrize(
    ("line", "script", "notice"),
    [
        ("sbatch --signal=B:USR1@90 train.sh", "", Notice("USR1", 90, True)),
        ("sbatch --signal R:SIGusr2 ./train.sh", "", Notice("USR2", 60)),
        ("sbatch train.sh", "#!/bin/sh\n\n#SBATCH -N1 --signal='10@5'\r\nwork", Notice("10", 5)),
        ("sbatch --signal=INT@1 train.sh", "#SBATCH --signal=B:USR1@90", Notice("INT", 1)),
        ("sbatch --wrap=work --signal=INT@1", "", Notice("INT", 1)),
        ("sbatch train.sh --signal=USR1", "", None),
        ("", "##SBATCH --signal=USR1\n#SBATCH -N1 # --signal=USR1\nwork\n#SBATCH --signal=USR1", None),
        ("sbatch --signal=KILL@5 train.sh", "", None),
        ("sbatch --signal=B:09 train.sh", "", None),
        ("sbatch --signal=--user=bob train.sh", "", None),
    ],
)
def test_a_jobs_own_signal_is_read_as_sbatch_reads_it(line, script, notice):
    assert own_signal(options_in(line, script, "/home/alice/train.sh")) == notice
