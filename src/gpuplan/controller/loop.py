"""The event loop, which polls the cluster and runs a scheduling cycle whenever something has happened.

`python -m gpuplan.controller.loop CONFIG` runs it. It keeps working while Prefect and MLflow are down.

Between replans, the heuristic answers each event at once, and keeps to the step's plan. An arrival, an
ending, a lost node, a surge, a directive and the end of a warm-up or a back-off are all events, and a cycle
runs each minute even without one. A swap cap counts these cycles' changes together with the replan's.

- A service that is saturated or cannot be seen, and a job that does not start, go to `scheduler.safeguards`.
  Other jobs pass a job that is backed off.
- A running job that disappears enters the history as cancelled. On Slurm that happens only while the
  accounting is out of reach, and the record later replaces the guess.
- A waiting job that its user edits is planned as it now is, within a minute. Nodes that were reserved for it
  are given up or chosen anew, and the MILP's proposal is followed only where it is still legal.
"""

import logging
import math
import sys
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from threading import Thread

from gpuplan.config.settings import Settings
from gpuplan.controller.audit_spool import store_spooled
from gpuplan.controller.budgets import BudgetRefresher
from gpuplan.controller.configuration import Configuration
from gpuplan.controller.directives import closing
from gpuplan.controller.handover import hand_back
from gpuplan.controller.writer import LONG_QUEUE, Committed, react
from gpuplan.environment import tune_garbage_collector
from gpuplan.installation import Installation, open_installation
from gpuplan.integrations.interface import Watchable
from gpuplan.model.errors import GpuplanError
from gpuplan.model.jobs import Attempt
from gpuplan.model.snapshot import Snapshot, StartJob
from gpuplan.model.units import MINUTE, Instant
from gpuplan.storage.directives import read_revision
from gpuplan.storage.failures import forget_failures, note_failure
from gpuplan.storage.presence import planner_present
from gpuplan.storage.state_folder import Position, beat, position
from gpuplan.training.champions import Models, load_models

RELOAD_MODELS_EVERY = REPEAT_WARNINGS_EVERY = 10 * MINUTE
# At the start, champions are waited for this long before the priors forecast.
FIRST_LOAD_SECONDS = 10.0
# Even with no event, waiting jobs grow more urgent and the stored plan grows stale.
LONGEST_QUIET = MINUTE
# On Slurm, the loop polls BUSY_POLLS times as often for BUSY_SECONDS after an action. At other times it polls
# half as often, but is never more than MOST_IDLE_DELAY seconds late.
BUSY_POLLS, BUSY_SECONDS, MOST_IDLE_DELAY = 10, 30.0, 3.0
# For this long, the starts that the last cycle made wake no new cycle, which could delay the answer to an
# ending. On Kubernetes this holds only with a long queue.
SETTLE_SECONDS = 10.0

log = logging.getLogger("gpuplan")


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.INFO)
    tune_garbage_collector()
    try:
        run(Path(sys.argv[1]))
    except GpuplanError as error:
        sys.exit(f"error: {error}")


def run(config: Path) -> None:
    """Poll for ever. An error is logged, and never ends the loop."""
    loop = EventLoop(config)
    while True:
        try:
            if (committed := loop.tick()) and committed.actions and committed.mode == "apply":
                log.info("%s", "; ".join(map(repr, committed.actions)))
        except GpuplanError as error:
            _warn_sparingly(str(error))
        except Exception:  # Whatever went wrong, the cluster must not be left unattended for it.
            log.exception("The cycle failed, and will be tried again.")
            time.sleep(min(10 * loop.settings.schedule.poll_seconds, MINUTE))
        loop.wait()


class EventLoop:
    """What lasts between polls: the settings, the open installation, the models and the last snapshot."""

    def __init__(self, config: Path, clock: Callable[[], Instant] = time.time) -> None:
        self._configuration, self._clock = Configuration(config), clock
        self.settings = self._configuration.load()
        self.budgets = BudgetRefresher()
        self._opened = ExitStack()
        self._presence: ExitStack | None = None
        self._installation: Installation | None = None
        self._models, self._models_due = Models(), 0.0
        self._loading: Thread | None = None
        self._seen: Snapshot | None = None
        self._wake, self._last_action = math.inf, -math.inf
        self._started: set[str] = set()
        self._quiet_poll_seconds = 0.0  # How long a poll takes that runs no cycle.
        self._position: Position | None = None
        self._closures: object = []

    def tick(self) -> Committed | None:
        """Poll once, and commit if anything happened. After an error, the next tick starts afresh."""
        try:
            committed = self._poll()
        except Exception as error:
            said = str(error) if isinstance(error, GpuplanError) else f"{error!r}. See the event loop's log."
            note_failure(self.settings.state_dir, said, self._clock())
            raise
        forget_failures(self.settings.state_dir)
        return committed

    def wait(self) -> None:
        """Wait for the next poll. A change on Kubernetes brings it forward, up to half the loop's time."""
        most, cluster = self.pause_seconds(), self._installation and self._installation.cluster
        if not isinstance(cluster, Watchable):
            time.sleep(most)
        else:  # While it is released, each poll lists the whole cluster to hand it back.
            cluster.wait(most if self._position == "released" else min(self._quiet_poll_seconds, most), most)

    def pause_seconds(self) -> float:
        """How long to wait before the next poll.

        Every poll is a request to slurmctld, so they are fewer while nothing happens. But freed GPUs stay
        idle until the next, so they come quickly while held jobs are being started.
        """
        usual = self.settings.schedule.poll_seconds
        if not self.settings.slurm:
            return usual
        if self._clock() - self._last_action < BUSY_SECONDS:
            return max(usual / BUSY_POLLS, min(self._quiet_poll_seconds, usual))
        return usual + min(usual, MOST_IDLE_DELAY)

    def close(self) -> None:
        self.budgets.wait()
        self._start_afresh()
        if self._presence:
            self._presence.close()
            self._presence = None

    def _poll(self) -> Committed | None:
        self._show_presence()
        self._reload_settings()
        try:
            if self._position == "released":
                hand_back(self.settings, "released")
            installation = self._aware_of_closures(self._installation or self._open())
            installation.share_presence()
            try:
                store_spooled(installation.engine, self.settings.state_dir)
            except OSError as error:
                _warn_sparingly(f"The operator's actions could not be moved into the audit log: {error}")
            self._refresh_models(installation)
            began = time.monotonic()
            if committed := react(installation, self._models, self._cause):
                self._wake = committed.wake
                if self._seen:
                    self.budgets.refresh_if_due(installation, self._seen)
                if committed.mode == "apply" and committed.actions:
                    self._last_action = committed.time
                    self._started = {a.job_id for a in committed.actions if isinstance(a, StartJob)}
            else:
                self._quiet_poll_seconds = time.monotonic() - began
            return committed
        except Exception:
            with self._opened.pop_all():  # The database then explains its own errors.
                self._start_afresh()
                raise

    def _show_presence(self) -> None:
        """Let commands see that a planner runs here, and `up` that the loop does not hang."""
        with suppress(GpuplanError, OSError):  # A released cluster is handed back even so.
            if not self._presence:
                presence = ExitStack()
                presence.enter_context(planner_present(self.settings.state_dir))
                self._presence = presence
            beat(self.settings.state_dir, "loop")

    def _start_afresh(self) -> None:
        self._installation = self._seen = None
        self._opened.close()

    def _open(self) -> Installation:
        self._installation = self._opened.enter_context(open_installation(self.settings, self._clock))
        return self._installation

    def _aware_of_closures(self, installation: Installation) -> Installation:
        """Open it anew if nodes were closed or opened for a drain, since its managers keep what they read."""
        known, self._closures = self._closures, closing.told(installation.journal)
        if known == self._closures:
            return installation
        self._start_afresh()
        return self._open()

    def _reload_settings(self) -> None:
        """Follow a change to the configuration, or a pause, resume or release."""
        settings = self._configuration.load()
        if self._configuration.warning:
            _warn_sparingly(self._configuration.warning)
        if settings.state_dir != self.settings.state_dir:
            self.close()
        if (settings, now := position(settings.state_dir)) != (self.settings, self._position):
            self._start_afresh()
            self.settings, self._position, self._models = settings, now, self._models.without_cache()

    def _cause(self, snapshot: Snapshot) -> str | None:
        before = self._seen
        if before and self._started and snapshot.time < before.time + SETTLE_SECONDS:
            before = _once_started(before, self._started, snapshot)
        assert self._installation
        snapshot = replace(snapshot, revision=read_revision(self._installation.engine))
        if cause := _cause_between(self.settings, before, snapshot, self._wake):
            self._seen, self._started = snapshot, set()
        return cause

    def _refresh_models(self, installation: Installation) -> None:
        """Load the champions again if that is due. A thread does it, since MLflow may hang."""

        def load() -> None:
            self._models = self._models.updated_with(load_models(installation))

        if self._clock() >= self._models_due and not (self._loading and self._loading.is_alive()):
            is_first, self._models_due = self._loading is None, self._clock() + RELOAD_MODELS_EVERY
            self._loading = Thread(target=load, daemon=True)
            self._loading.start()
            self._loading.join(FIRST_LOAD_SECONDS if is_first else 0)


def _once_started(before: Snapshot, started: Collection[str], now: Snapshot) -> Snapshot:
    """`before` as it should look once these jobs have started, so that their starts count as no change.

    The next tasks of an array, which were only counted before, take the places of those that started.
    """
    is_long = len(before.waiting) >= LONG_QUEUE
    begun = {j.id: j for j in before.waiting if j.id in started and (is_long or j.manager == "slurm")}
    known, waiting = {job.id for job in before.waiting}, [j for j in before.waiting if j.id not in begun]
    new = [job for job in now.waiting if job.id not in known]
    moved_up = new if len(new) == sum(before.unlisted.values()) - sum(now.unlisted.values()) else []
    running = [*before.running, *(Attempt(job, before.time) for job in begun.values())]
    return replace(before, waiting=[*waiting, *moved_up], running=running)


def _cause_between(settings: Settings, before: Snapshot | None, now: Snapshot, wake: Instant) -> str | None:
    """The most urgent reason to run a cycle, or None. `before` is what the last cycle saw."""
    if before is None:
        return "start"
    running, were_running = ({attempt.job.id for attempt in seen.running} for seen in (now, before))
    # A stopped job loses its earliest start once its last processes have gone, which may be early.
    waiting, were_waiting = (
        {(job.id, job.managed, job.earliest is None) for job in seen.waiting} for seen in (now, before)
    )
    placed, were_placed = ([state.placed_gpus for state in seen.services.values()] for seen in (now, before))
    causes = {
        "surge": now.saturated - before.saturated,
        "directive": now.revision != before.revision,
        "node": (list(now.nodes), now.interrupted) != (list(before.nodes), before.interrupted),
        "stuck": now.stuck,
        "step": settings.step_start(now.time) != settings.step_start(before.time),
        "ending": were_running - running,
        "arrival": waiting - were_waiting,
        "change": (running, waiting, now.holdings, placed, now.metrics_stale)
        != (were_running, were_waiting, before.holdings, were_placed, before.metrics_stale),
        "clock": now.time >= min(wake, before.time + LONGEST_QUIET),
    }
    return next((cause for cause, happened in causes.items() if happened), None)


def _warn_sparingly(message: str) -> None:
    _warn(message, int(time.time() // REPEAT_WARNINGS_EVERY))


@lru_cache(maxsize=16)
def _warn(message: str, period: int) -> None:
    log.warning("%s", message)


if __name__ == "__main__":
    main()
