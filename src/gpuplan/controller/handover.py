"""Pausing, resuming and handing the cluster back, by an operator's command or by the watchdog.

None of it needs the database. On a full disk it still works, though its audit records are lost.
"""

import time
from contextlib import suppress
from pathlib import Path

from gpuplan.config.settings import Settings
from gpuplan.controller.audit_spool import add_to_spool
from gpuplan.integrations.interface import ReleaseResult
from gpuplan.integrations.real_cluster import RealCluster
from gpuplan.storage import state_folder
from gpuplan.storage.audit import AuditRecord, operator_record
from gpuplan.storage.state_folder import Position

_VERBS: dict[Position, str] = {"running": "resume", "paused": "pause", "released": "release"}


def switch_to(state_dir: Path, position: Position) -> None:
    """Pause, resume or release gpuplan, and record that an operator did."""
    was_released, now = state_folder.position(state_dir) == "released", time.time()
    state_folder.set_position(state_dir, position)
    with suppress(OSError):  # The switch is set, which a full disk must not hide.
        if position == "running" and was_released:
            state_folder.forget_applied(state_dir)
        add_to_spool(state_dir, [operator_record(now, _VERBS[position])])


def hand_back(settings: Settings, cause: str) -> ReleaseResult:
    """Release every held job, and return the services to their peak.

    `cause` is "operator", or the part of gpuplan that does it. Failures are left out of the audit log,
    since this is repeated for as long as they last.
    """
    released, now = RealCluster(state_folder.as_ever_applied(settings)).release(), time.time()
    if cause == "operator":
        records = [operator_record(now, "release", what) for what in released.done]
    else:
        records = [AuditRecord(now, "apply", cause, "release", what, applied=now) for what in released.done]
    with suppress(OSError):  # A full disk must not hide what was done.
        add_to_spool(settings.state_dir, records)
    return released
