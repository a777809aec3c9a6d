"""The event loop's side of the state that machines share."""

from gpuplan.installation import Installation


def answer_request(installation: Installation) -> None:
    installation.share_presence()
