"""Delivering the webhook's messages, one at a time and in order, with retries.

What is still to be sent is kept in the state folder, and not in the database, whose outage is news too.
"""

import logging
import math
import time
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal, NamedTuple

from filelock import FileLock
from pydantic import BaseModel

from gpuplan.config.settings import Settings
from gpuplan.config.web import WEBHOOK_VARIABLE, Topic
from gpuplan.controller.configuration import Configuration
from gpuplan.model.errors import InputError
from gpuplan.model.units import HOUR, MINUTE, Instant
from gpuplan.scheduler.safeguards import pause_after
from gpuplan.storage.state_folder import read_record, writable_folder, write_record
from gpuplan.web.client import client_for
from gpuplan.web.webhook.messages import Batch, greeting, message_of
from gpuplan.web.webhook.news import Reported

OUTBOX = "webhook.json"
# Each look reads the whole queue, and gives at most one message of each topic.
LOOK_EVERY = MINUTE
# Slack takes one message a second.
TICK_SECONDS, TIMEOUT_SECONDS = 1.0, 10.0
FIRST_PAUSE, LONGEST_PAUSE = 5.0, 10 * MINUTE
# About a day of tries. A message that is refused for its content gets fewer, since others wait behind it.
MOST_TRIES, MOST_TRIES_IF_REFUSED = 150, 3
BAD_CONTENT = (400, 413, 422)

log = logging.getLogger(__name__)


class Outbox(BaseModel):
    """All that outlasts a restart. A message is stored before it is sent, so a repeat has the same `id`."""

    version: Literal[1] = 1
    memory: Reported = Reported()
    batches: dict[Topic, Batch] = {}
    messages: list[dict[str, Any]] = []
    failures: int = 0
    address_hash: str = ""

    def greet_if_new(self, url: str, settings: Settings) -> None:
        """Put a greeting ahead of all else, unless this is the address that was greeted last."""
        if (address_hash := sha256(url.encode(errors="replace")).hexdigest()[:16]) != self.address_hash:
            news = (message for message in self.messages if message["topic"] != "connected")
            self.messages, self.failures, self.address_hash = [greeting(settings), *news], 0, address_hash


class _Failure(NamedTuple):
    cause: str
    most_tries: int = MOST_TRIES
    least_pause: float = 0


def read_outbox(state_dir: Path) -> Outbox | None:
    return read_record(state_dir / OUTBOX, Outbox)


def run(config: Path, url: str) -> None:
    """Report for ever. Of several servers that share a state folder, one does so at a time."""
    logging.getLogger("httpx").setLevel(logging.WARNING)  # It would log each request's address.
    configuration = Configuration(config)
    while True:
        try:
            with FileLock(writable_folder(configuration.load().state_dir) / "webhook.lock", poll_interval=1):
                sender = Sender(configuration, url)
                while True:
                    sender.tick()
                    time.sleep(TICK_SECONDS)
        except Exception:  # Nobody waits for this thread.
            log.exception("The webhook failed, and will start again.")
            time.sleep(LOOK_EVERY)


class Sender:
    """The sender looks for news each minute, and posts at most one message a second.

    If the receiver gives no answer in 10 seconds, or any but a 2xx, the message is sent again after 5
    seconds, and then after twice as long each time, up to 10 minutes. A `Retry-After` in seconds is obeyed,
    up to an hour. The message is dropped after 150 tries, which take about a day, or after three if the
    answer is 400, 413 or 422. News that comes meanwhile is gathered into one more message for each topic.

    Failures are logged in `logs/api.log`. What is still to be sent is kept in `webhook.json`, so after a
    restart the sender goes on from there, and also reports the jobs that were stopped meanwhile.
    """

    def __init__(
        self, configuration: Configuration, url: str, clock: Callable[[], Instant] = time.time
    ) -> None:
        self._configuration, self._url, self._clock = configuration, url, clock
        self._settings: Settings = configuration.load()
        self._outbox = read_outbox(self._settings.state_dir) or Outbox()
        self._outbox.greet_if_new(url, self._settings)
        self._looked = self._next_try = -math.inf

    def tick(self) -> None:
        """Look if that is due, and try at most one message."""
        outbox = self._outbox
        if abs(self._clock() - self._looked) >= LOOK_EVERY:
            self._look()
        if not outbox.messages and outbox.batches:
            topic = next(iter(outbox.batches))
            outbox.messages.append(message_of(topic, outbox.batches.pop(topic), self._settings))
            self._store()
        if outbox.messages and self._clock() >= self._next_try:
            self._try(outbox.messages[0])

    def _look(self) -> None:
        self._looked, self._settings = self._clock(), self._configuration.load()
        for event in self._outbox.memory.news(self._settings, self._looked, self._configuration.error):
            if event.topic in self._settings.webhook.topics:
                self._outbox.batches.setdefault(event.topic, Batch()).add(event)
        self._store()

    def _try(self, message: dict[str, Any]) -> None:
        outbox, failure = self._outbox, _post(self._url, message)
        if failure and outbox.failures + 1 < failure.most_tries:
            outbox.failures += 1
            pause = max(pause_after(outbox.failures, FIRST_PAUSE, LONGEST_PAUSE), failure.least_pause)
            self._next_try = self._clock() + pause
            log.warning("%s %s. The message is sent again in %.0f s.", WEBHOOK_VARIABLE, failure.cause, pause)
        else:
            if failure:
                log.error(
                    "%s %s. This message is dropped: %s", WEBHOOK_VARIABLE, failure.cause, message["text"]
                )
            outbox.messages, outbox.failures = outbox.messages[1:], 0
        self._store()

    def _store(self) -> None:
        try:
            write_record(self._settings.state_dir / OUTBOX, self._outbox)
        except OSError as error:  # A full disk is just when alerts matter.
            log.warning(
                "%s cannot be written (%s), so a restart may repeat messages.", OUTBOX, error.strerror
            )


def _post(url: str, message: dict[str, Any]) -> _Failure | None:
    """A failure quotes neither the error nor the answer, since either may hold the address."""
    try:
        with (
            client_for(url) as client,
            client.stream("POST", url, json=message, timeout=TIMEOUT_SECONDS) as answer,
        ):
            code, wait = answer.status_code, answer.headers.get("retry-after", "")
    except InputError as error:
        return _Failure(f"was not tried ({str(error).rstrip('.')})")
    except Exception as error:
        return _Failure(f"did not answer ({type(error).__name__})")
    if answer.is_success:
        return None
    tries = MOST_TRIES_IF_REFUSED if code in BAD_CONTENT else MOST_TRIES
    return _Failure(f"answered with status {code}", tries, min(float(wait), HOUR) if wait.isdecimal() else 0)
