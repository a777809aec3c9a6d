"""Which service a row or a series is the demand of."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.history import values
from gpuplan.history.export import UnsettledError
from gpuplan.history.sheet import Sheet

SERVICE_HEADINGS = ("service", "service_name", "model_name", "model", "model_id", "deployment", "app")


def sole_service(path: Path, given: str | None, services: Sequence[ServiceSettings]) -> str:
    """For a file that names none."""
    if given:
        return given
    if len(services) == 1:
        return services[0].name
    example = services[0].name if services else "chat"
    raise UnsettledError(
        f"{path}: does not say whose demand it is. Name the service, like --service {example}.", "service"
    )


def configured_name(name: str, services: Sequence[ServiceSettings]) -> str:
    """A service is also known by its model and its deployment."""
    if any(service.name == name for service in services):
        return name
    for service in services:
        deployment = service.deployment or ""
        others = service.name, service.metrics.model or "", deployment, deployment.partition("/")[2]
        if name.casefold() in {other.casefold() for other in others if other}:
            return service.name
    return name


def whose(
    names: Sequence[str], given: str | None, services: Sequence[ServiceSettings]
) -> tuple[dict[str, str], list[str]]:
    """The service for each name that counts, and sentences on it.

    `given` picks its own out of the names. If it is not among them, all are its own.
    Names that differ only in letter case are one service, spelt like the first, unless both are configured.
    """
    first = {name.casefold(): name for name in reversed([given, *names]) if name}
    configured = {service.name for service in services}
    found = {
        name: name if name in configured else configured_name(first[name.casefold()], services)
        for name in names
    }
    if given:
        own = [name for name in names if given in (name, found[name])]
        found = dict.fromkeys(own or names, given)
    renamed = [f"{name!r} is {service}" for name, service in found.items() if name != service]
    return found, [f"Services: {', '.join(renamed[:20])}."] if renamed else []


def row_services(sheet: Sheet, services: Sequence[ServiceSettings]) -> "pd.Series[str]":
    """Of the rows that count: those of services other than `--service` are left out."""
    if "service" not in sheet.cells:
        name = sole_service(sheet.path, sheet.hints.service, services)
        sheet.note(
            f"Service: {name}." if sheet.hints.service else f"Service: {name}, the only one configured."
        )
        return pd.Series(name, index=sheet.cells.index, dtype="str")
    names = values.names(sheet, "service")
    found, sentences = whose(list(names.value_counts().index), sheet.hints.service, services)
    sheet.understood.extend(sentences)
    owners = names.map(found).astype("str")
    sheet.reject("service", names.isna(), "needs a value")
    others = names.notna() & owners.isna()
    return sheet.leave_out(owners.to_frame("service"), others, "of other services")["service"]
