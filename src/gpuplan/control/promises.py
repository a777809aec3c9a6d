"""When each waiting job may expect to start."""

from gpuplan.control.memory import Promise
from gpuplan.control.outlook import Outlook
from gpuplan.domain.plan import Plan


def promises(outlook: Outlook, published: Plan) -> dict[str, Promise]:
    now, step = outlook.snapshot.time, outlook.settings.step_seconds
    waits = {job.id: outlook.step_start + job.start * step - now for job in published.jobs if job.start}
    return {job_id: Promise(now + (wait - step) / 8, now + 3 * wait + step) for job_id, wait in waits.items()}
