"""The webhook's events, its messages and their delivery."""

from gpuplan.web.webhook.messages import Message
from gpuplan.web.webhook.news import Event, Kind, Reported
from gpuplan.web.webhook.sender import Sender
from tools.reference.markdown import attribute_docstrings, blocks, details, docstring, table


def page() -> str:
    kinds = (
        (f"`{Kind[name].topic}`", f"`{Kind[name]}`", when)
        for name, when in attribute_docstrings(Kind).items()
    )
    return blocks(
        "# Webhook",
        "The [webhook](../guides/monitor.md) posts these events. `webhook.topics` chooses among the topics.",
        "## What is reported",
        table(("Topic", "Kind", "When"), kinds),
        details(Reported),
        "## Messages",
        docstring(Message),
        _fields(Message),
        "Each event has these fields.",
        _fields(Event),
        "## Delivery",
        docstring(Sender),
    )


def _fields(model: type) -> str:
    return table(
        ("Field", "Meaning"), ((f"`{name}`", text) for name, text in attribute_docstrings(model).items())
    )
