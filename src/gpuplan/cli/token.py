"""The command that makes, lists and revokes the API tokens of teams: `token`."""

import sys
import time
from typing import Annotated, Literal

import typer

from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_last_good, warn
from gpuplan.model.errors import InputError
from gpuplan.model.wording import listed, printable


def token(
    action: Annotated[Literal["create", "list", "revoke"], typer.Argument(help="What to do.")],
    name: Annotated[
        str, typer.Argument(metavar="[TEAM|ID]", help="The team of a new token, or the token to revoke.")
    ] = "",
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Create, list or revoke API tokens that read only one team's jobs.

    For example: gpuplan token create vision

    The team is the one that `gpuplan explain` shows for a job: a configured team, or else a Slurm account or
    a Kubernetes namespace. A team may have several tokens. Each change takes effect at once, and is in the
    audit log. Only a hash is stored, so a lost token cannot be shown again.

    The server needs a GPUPLAN_API_TOKEN of its own, of at least 16 characters. Without one it shows
    everything to anyone who can reach it, and so it refuses teams' tokens. A token does not limit what
    `squeue` or `kubectl` shows, and the run-time model is still trained on every team's jobs.
    """
    if action != "list" and not (name.strip() and name.isprintable()):
        wanted = "the team's name" if action == "create" else "an id from `gpuplan token list`"
        raise InputError(f"token {action}: give {wanted}.")
    _, settings = load_last_good(config)

    from gpuplan.config.web import TEAM_TOKEN_PREFIX, TOKEN_VARIABLE
    from gpuplan.model.units import iso
    from gpuplan.storage import tokens
    from gpuplan.storage.database import open_database
    from gpuplan.storage.journal import Journal

    with open_database(settings) as engine:
        journal = Journal(engine)
        if action == "create":
            made, secret = tokens.create_token(journal, name, TEAM_TOKEN_PREFIX, time.time())
            print(secret)
            print(
                f"This is token {made.id}, for team {name}. It is not shown again. The team sets it as "
                f"{TOKEN_VARIABLE}, and the server needs a {TOKEN_VARIABLE} of its own.",
                file=sys.stderr,
            )
            if (teams := [team.name for team in settings.teams]) and name not in teams:
                warn([f"The teams are {listed(teams)}, so this reads the account or namespace '{name}'."])
        elif action == "revoke":
            revoked = tokens.revoke_token(journal, name, time.time())
            print(f"Revoked token {revoked.id} of team {revoked.team}.")
        else:
            found = (each for each in tokens.list_tokens(journal) if name in ("", each.team))
            lines = [f"{each.id}  {iso(round(each.created))}  {printable(each.team)}" for each in found]
            print(*lines or ["There are no tokens. Make one with `gpuplan token create TEAM`."], sep="\n")
