"""The body of a message: `text` for a chat, and the same events as fields for a program."""

import html
import re
from collections import Counter
from typing import Any, Literal
from uuid import uuid4

from pydantic import BaseModel

from gpuplan.config.settings import Settings
from gpuplan.config.web import Topic
from gpuplan.model.wording import listed
from gpuplan.web.webhook.news import Event

MOST_LINES, MOST_EVENTS = 10, 100
HEADINGS: dict[Topic, str] = {
    "stopped": "{count:,} jobs were stopped",
    "cannot_start": "{count:,} jobs cannot start",
    "budget": "{count:,} warnings of budgets",
    "alert": "{count:,} alerts began or ended",
}
# Where a chat would see a mention, a web address or a Markdown link.
_LIVE_TEXT = re.compile(r"(?<=@)|(?<=:)(?=//)|(?<=\w\.)(?=[^\W\d])|(?<=\])(?=\()")
_ZERO_WIDTH_SPACE = "\u200b"


class Message(BaseModel):
    """Each message is a JSON object with all the new events of one topic."""

    text: str
    """For a chat: a count, and the last ten events. It escapes `&`, `<` and `>`, and breaks mentions and web
    addresses with a zero-width space, so a job's name can neither ping anyone nor make a link."""
    mrkdwn: Literal[False] = False
    """Always false, so that Slack takes nothing in the text for markup."""
    version: Literal[1] = 1
    """The version of this format."""
    id: str
    """It stays the same when a message is sent again, as one that was not acknowledged is."""
    installation: str | None
    """The installation's `name`."""
    synthetic: bool
    """Whether the cluster is the simulated one."""
    topic: str
    """The events' topic, or `connected` for the first message to a new address."""
    count: int
    """How many events there were."""
    events: list[Event]
    """The last 100 of them."""


class Batch(BaseModel):
    """The events of one topic that await a message. It counts them all, and keeps only the newest."""

    count: int = 0
    teams: Counter[str] = Counter()
    events: list[Event] = []

    def add(self, event: Event) -> None:
        self.count += 1
        self.teams.update(filter(None, [event.team]))
        self.events = [*self.events, event][-MOST_EVENTS:]


def greeting(settings: Settings) -> dict[str, Any]:
    """The first message, which shows that the address works."""
    return _message(["This webhook is connected."], "connected", Batch(), settings)


def message_of(topic: Topic, batch: Batch, settings: Settings) -> dict[str, Any]:
    lines = [event.text for event in batch.events[-MOST_LINES:]]
    if batch.count > 1:
        lines = [f"{HEADINGS[topic].format(count=batch.count)}.", *(f"• {line}" for line in lines)]
    if batch.count > MOST_LINES:
        teams = listed(f"{team} ({count:,})" for team, count in batch.teams.most_common())
        lines.append(f"These are the last {MOST_LINES}." + f" The teams are {teams}." * bool(teams))
    return _message(lines, topic, batch, settings)


def _message(lines: list[str], topic: str, batch: Batch, settings: Settings) -> dict[str, Any]:
    source = " ".join(filter(None, ["gpuplan", settings.name, "" if settings.managers else "(simulated)"]))
    message = Message(
        text=inert(f"{source}: " + "\n".join(lines)),
        id=uuid4().hex,
        installation=settings.name,
        synthetic=not settings.managers,
        topic=topic,
        count=batch.count,
        events=batch.events,
    )
    return message.model_dump(mode="json", exclude={"events": {"__all__": {"topic"}}})


def inert(text: str) -> str:
    """The text in a form that pings nobody and links nowhere, whatever a user has named a job."""
    return html.escape(_LIVE_TEXT.sub(_ZERO_WIDTH_SPACE, text), quote=False)
