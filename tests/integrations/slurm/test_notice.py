import pytest

from gpuplan.integrations.slurm.notation import PinNote, split_pin_note, with_pin_note
from gpuplan.integrations.slurm.notice import Notice, own_signal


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
    assert own_signal(line, script, "/home/alice/train.sh") == notice


@pytest.mark.parametrize(
    ("text", "note"),
    [("a #gpuplan:1:5:0:n2", PinNote(5, 0, "n2")), ("a #gpuplan:2:5:1::65", PinNote(5, 1, "", 65))],
)
def test_both_formats_of_the_note_are_read_and_written(text, note):
    assert (split_pin_note(text), with_pin_note("a", note)) == (("a", note), text)
