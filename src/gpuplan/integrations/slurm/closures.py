"""Closing Slurm's nodes for a drain, with a maintenance reservation that Slurm itself begins and ends."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from gpuplan.integrations.slurm.commands import SlurmCommands
from gpuplan.integrations.slurm.nodes import SlurmReservation
from gpuplan.model.cluster import Maintenance
from gpuplan.model.gpu_units import machine_of
from gpuplan.model.units import Instant


def close_nodes(
    commands: SlurmCommands, wanted: Sequence[Maintenance], withdrawn: Sequence[Maintenance], now: Instant
) -> None:
    """Make each wanted window's reservation unless it exists, and delete those of the withdrawn ones."""
    existing = {reservation.window.name for reservation in commands.reservations()}
    for window in (window for window in withdrawn if window.name in existing):
        commands.run("scontrol", "delete", f"ReservationName={window.name}")
    machines = {node.name for node in commands.nodes()}
    for window in _on(machines, [window for window in wanted if window.name not in existing]):
        # Relative times mean the same whatever zone the command runs in.
        start, end = (f"now+{max(round(time - now), 0)}" for time in (window.start, window.end))
        commands.run(
            *("scontrol", "create", "reservation", f"ReservationName={window.name}"),
            *(f"StartTime={start}", f"EndTime={end}", f"Nodes={','.join(window.nodes)}"),
            *("Flags=MAINT,IGNORE_JOBS", "Users=root"),
        )


def as_if_closed(
    reservations: Sequence[SlurmReservation],
    machines: Collection[str],
    wanted: Sequence[Maintenance],
    withdrawn: Sequence[Maintenance],
) -> list[SlurmReservation]:
    """The reservations that `close_nodes` would leave."""
    ours = {window.name for window in (*wanted, *withdrawn)}
    others = [reservation for reservation in reservations if reservation.window.name not in ours]
    return [*others, *(SlurmReservation(window, True) for window in _on(machines, wanted))]


def _on(machines: Collection[str], windows: Sequence[Maintenance]) -> list[Maintenance]:
    """The part of each window that is on Slurm's machines."""
    return [
        replace(window, nodes=own)
        for window in windows
        if (own := tuple(dict.fromkeys(m for m in map(machine_of, window.nodes) if m in machines)))
    ]
