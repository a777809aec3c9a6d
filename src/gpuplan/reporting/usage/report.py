"""The whole report: its sections, and the findings that are worth most."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from gpuplan.reporting.usage import capacity, chargeback, triage, waste
from gpuplan.reporting.usage.ledger import Ledger
from gpuplan.reporting.usage.parts import Evidence, Finding, Section, Table

MOST_FINDINGS = 5
_PART_OF = {"waste-replicas": "waste-reservation"}


@dataclass(frozen=True, slots=True, eq=False)
class Report:
    evidence: Evidence
    ledger: Ledger
    sections: list[Section]

    @property
    def tables(self) -> dict[str, Table]:
        return {table.name: table for section in self.sections for table in section.tables}

    @property
    def findings(self) -> list[Finding]:
        """Dearest first, and spend that is no waste last."""
        found = (finding for section in self.sections for finding in section.findings)
        return sorted(found, key=lambda f: (f.is_waste, f.money or 0, f.gpu_hours), reverse=True)

    @property
    def top_findings(self) -> list[Finding]:
        """The dearest of each kind, so that none crowds out the rest. A part is of its whole's kind."""
        firsts: dict[str, Finding] = {}
        for finding in self.findings:
            firsts.setdefault(_PART_OF.get(finding.table, finding.table), finding)
        return list(firsts.values())[:MOST_FINDINGS]


def report_of(
    evidence: Evidence, ledger: Ledger, bill: pd.DataFrame, closed: Mapping[str, Any] | None = None
) -> Report:
    sections = [capacity.section(evidence, ledger), chargeback.section(evidence, bill, closed)]
    return Report(evidence, ledger, [*sections, waste.section(evidence), triage.section(evidence)])
