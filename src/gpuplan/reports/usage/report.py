"""The whole report: its sections, and the findings that are worth most."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from gpuplan.reports.usage.data import Finding, ReportData, ReportTable, Section
from gpuplan.reports.usage.sections import capacity, chargeback, triage, waste
from gpuplan.reports.usage.usage_table import UsageTable

MOST_FINDINGS = 5
_PART_OF = {"waste-replicas": "waste-reservation"}


@dataclass(frozen=True, slots=True, eq=False)
class Report:
    evidence: ReportData
    usage: UsageTable
    sections: list[Section]

    @property
    def tables(self) -> dict[str, ReportTable]:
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
    evidence: ReportData, usage: UsageTable, bill: pd.DataFrame, closed: Mapping[str, Any] | None = None
) -> Report:
    sections = [capacity.section(evidence, usage), chargeback.section(evidence, bill, closed)]
    return Report(evidence, usage, [*sections, waste.section(evidence), triage.section(evidence)])
