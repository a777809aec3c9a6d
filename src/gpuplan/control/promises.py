"""When each waiting job may expect to start."""

from gpuplan.control.memory import Promise
from gpuplan.control.outlook import Outlook
from gpuplan.domain.plan import Plan


def promises(outlook: Outlook, published: Plan) -> dict[str, Promise]:
    """For every waiting job that can ever start."""
    now, step = outlook.snapshot.time, outlook.settings.step_seconds
    starts = published.explanation.starts.items()
    waits = {job_id: outlook.step_start + start * step - now for job_id, start in starts if start is not None}
    return {job_id: Promise(now + (wait - step) / 8, now + 3 * wait + step) for job_id, wait in waits.items()}
