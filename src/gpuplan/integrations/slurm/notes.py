"""What is written on a Slurm job, so that gpuplan needs no memory of its own to know whose hold or pin it is.

The submit plugin leaves a `Mark` in AdminComment, which nobody but an administrator can change afterwards.
What does change is kept as `Notes` at the end of the job's comment, which an Operator may write.

    gpuplan:1:n2                  The mark: the plugin held the job, which was submitted with ReqNodeList=n2.
    #gpuplan:waits:0              It waits for gpuplan before attempt 0. The other states: `held`, `left`.
    #gpuplan:1:1798170997:0:n2    It was pinned at that time for attempt 0, and its own ReqNodeList is n2.

A job that is cancelled while it waits, or that ends before the next poll, keeps its note in the accounting.
"""

import re
from typing import Literal, NamedTuple, TypeAlias, cast

MOST_COMMENT_BYTES = 1024

# A person holds the job, it waits for gpuplan, or gpuplan has left it to Slurm for now.
HoldState: TypeAlias = Literal["held", "waits", "left"]

_MARK = re.compile(r"(?:^| )gpuplan:1:([\w.,\[\]-]*)(?: comment=(.*))?\Z", re.DOTALL)
_PIN = re.compile(r" ?#gpuplan:[12]:(\d{1,12}):(\d{1,6}):([\w.,\[\]-]*)(?::(\d{1,12}))?\Z")
_HOLD = re.compile(r" ?#gpuplan:(held|waits|left):(\d{1,6})(?: ([^#]*))?\Z")


class Mark(NamedTuple):
    """The ReqNodeList that a job was submitted with, and its comment if that leaves no room for notes."""

    own_nodes: str
    long_comment: str = ""


class PinNote(NamedTuple):
    """When a job was pinned to nodes, for which attempt, and the ReqNodeList that it had until then.

    Format 2 is for a job that is being stopped, and adds `notice_ends`.
    """

    time: int
    attempt: int
    own_nodes: str
    notice_ends: int | None = None

    def __str__(self) -> str:
        pin = f"{self.time}:{self.attempt}:{self.own_nodes}"
        return f" #gpuplan:1:{pin}" if self.notice_ends is None else f" #gpuplan:2:{pin}:{self.notice_ends}"


class HoldNote(NamedTuple):
    """Who holds a job before this attempt, and a few words for its owner."""

    state: HoldState
    attempt: int
    words: str = ""

    def __str__(self) -> str:
        return f" #gpuplan:{self.state}:{self.attempt} {self.words}".rstrip()


class Notes(NamedTuple):
    pin: PinNote | None = None
    hold: HoldNote | None = None

    def __str__(self) -> str:
        return f"{self.pin or ''}{self.hold or ''}"


def read_mark(admin_comment: str) -> Mark | None:
    return Mark(found[1], found[2] or "") if (found := _MARK.search(admin_comment)) else None


def split_notes(comment: str) -> tuple[str, Notes]:
    """The comment's own text, and the notes that follow it."""
    pin, hold = None, None
    if found := _HOLD.search(comment):
        comment = comment[: found.start()]
        hold = HoldNote(cast(HoldState, found[1]), int(found[2]), found[3] or "")
    if found := _PIN.search(comment):
        comment = comment[: found.start()]
        pin = PinNote(int(found[1]), int(found[2]), found[3], int(found[4]) if found[4] else None)
    return comment, Notes(pin, hold)


def room_after(comment: str) -> int:
    """The bytes that Slurm would still take. It is negative for a comment that is too long."""
    return MOST_COMMENT_BYTES - len(comment.encode(errors="surrogateescape"))
