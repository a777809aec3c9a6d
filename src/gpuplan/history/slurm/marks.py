"""What gpuplan notes at the end of a pinned job's comment. An Operator may not write AdminComment."""

import re
from typing import NamedTuple

_MARK = re.compile(r" ?#gpuplan:1:(\d{1,12}):(\d{1,6}):([\w.,\[\]-]*)\Z")


class Mark(NamedTuple):
    """When the job was pinned, for which attempt, and the ReqNodeList that it had until then."""

    time: int
    attempt: int
    own_nodes: str


def marked(comment: str, mark: Mark) -> str:
    return f"{comment} #gpuplan:1:{mark.time}:{mark.attempt}:{mark.own_nodes}"


def unmarked(comment: str) -> tuple[str, Mark | None]:
    if found := _MARK.search(comment):
        return comment[: found.start()], Mark(int(found[1]), int(found[2]), found[3])
    return comment, None
