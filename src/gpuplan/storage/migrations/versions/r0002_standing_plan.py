"""Who decided each action and why, and a standing plan in place of the order, bookings and routes."""

from typing import Any

from alembic import op
from sqlalchemy import JSON, Column, Text, column, select, table

revision = "0002"
down_revision = "0001"

latest = table("latest", column("name", Text), column("content", JSON))


def upgrade() -> None:
    op.add_column("audit", Column("decided_by", Text))
    op.add_column("audit", Column("reason", Text))

    connection = op.get_bind()
    changed = select(latest).where(latest.c.name.in_(["apply", "shadow", "solve"]))
    for name, content in connection.execute(changed).all():
        if name == "solve":
            row = {"name": "last solve", "content": content | {"data": _solve(content["data"])}}
        else:
            _convert_state(content["data"]["basis"])
            row = {"content": content}
        connection.execute(latest.update().where(latest.c.name == name).values(row))


def _convert_state(cycle: dict[str, Any]) -> None:
    """Booked jobs go first, by their starts, as they were dispatched.

    Routes, and the nodes and ends of bookings, only repeat the plan that is stored beside the state.
    """
    state = cycle["memory"]
    standing, bookings = state.pop("standing"), state.pop("bookings")
    del state["routes"]
    pools = {node["name"]: node["pool"] for node in cycle["snapshot"]["nodes"]}
    booked = {job: booking for job, booking in bookings.items() if booking}
    order = dict.fromkeys(
        [*sorted(booked, key=lambda job: booked[job]["start"]), *bookings, *standing["order"]]
    )
    running = {job for job, booking in booked.items() if booking["start"] <= cycle["step_start"]}
    starts = _starts([job for job in order if job not in running], standing["sizes"])
    for job in booked.keys() - running:
        booking = booked[job]
        starts[job] |= {"time": booking["start"], "pool": pools[booking["nodes"][0]], "gpus": booking["gpus"]}
    state |= {"plan": {"by": "heuristic", "starts": starts, "held": []}, "followed": None, "progress": {}}


def _solve(solve: dict[str, Any]) -> dict[str, Any]:
    """It was solved for the moment that it began, and named no step."""
    plan = {
        "by": "milp",
        "starts": _starts(solve["proposal"]["order"], solve["proposal"]["sizes"]),
        "held": [],
    }
    return {
        "proposal": {"time": solve["time"], "step_start": solve["time"], "plan": plan},
        "gap": solve["gap"],
    }


def _starts(order: list[str], sizes: dict[str, int]) -> dict[str, dict[str, Any]]:
    return {
        job: {"place": place, "time": None, "pool": "", "gpus": sizes.get(job, 0)}
        for place, job in enumerate(order)
    }
