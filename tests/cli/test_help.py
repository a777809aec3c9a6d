from typer.testing import CliRunner

from gpuplan.cli.app import _help_of, app


def test_help_wraps_a_paragraph_to_the_terminal_and_not_as_the_source_does():
    shown = CliRunner().invoke(app, ["estimate", "--help"], env={"COLUMNS": "300"}).output
    assert "or else for an 80 GB A100" in shown


def test_examples_and_lists_keep_their_lines():
    def command():
        """Do it.

        One
        sentence:
            gpuplan example
        - first
        - second
        """

    assert _help_of(command) == "Do it.\n\nOne sentence:\n    gpuplan example\n- first\n- second"
