"""Suggested limits and chains as the user sees them: a finding, the evidence, and a block to paste."""

import json
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

import yaml

from gpuplan.model.wording import counted, listed
from gpuplan.reports.formatting import TextTable, hours
from gpuplan.reports.replay_findings import MOST_GROUPS_SHOWN
from gpuplan.simulation.case import Case, CaseFile
from gpuplan.simulation.hidden_rules import FoundRules
from gpuplan.simulation.policies import POLICIES
from gpuplan.simulation.suggestion import Suggestion

YAML_FILE, JSON_FILE = SUGGESTION_FILES = "suggested_limits.yaml", "suggested_limits.json"


@dataclass(frozen=True, slots=True)
class ShownSuggestion:
    """`block` is what to paste, as `instruction` says. `document` is the same as the whole of `file`."""

    finding: str
    evidence: TextTable
    instruction: str
    block: str
    file: str
    document: str


def show_suggestion(case: Case, suggestion: Suggestion) -> ShownSuggestion:
    """`suggested_limits.yaml` has any suggested limits and chains. For a case folder, it is JSON instead."""
    section, rules, near = _section(suggestion.rules), suggestion.rules, suggestion.fidelity
    if isinstance(case.settings, CaseFile):
        block, file, place = f"{_json_member(section)},", JSON_FILE, "case.json, after its first brace"
        document = f"{{\n{_json_member(section)}\n}}\n"
    else:
        document = yaml.safe_dump(
            {"replay": section}, default_flow_style=None, sort_keys=False, allow_unicode=True
        )
        block, file, place = document.rstrip(), YAML_FILE, "the configuration"
    place += ", in place of its replay section" * bool(case.settings.replay)
    users = len({limit.user for limit in rules.limits})
    found = [f"limits on {counted(users, 'user')}"] * bool(users)
    found += [f"{counted(len(rules.chains), 'chain')} of jobs"] * bool(rules.chains)
    finding = (
        f"The history points to {listed(found)}, which this replay did not apply. With those, the simulated "
        f"mean wait under {POLICIES[near.baseline].name_in_text} would be "
        f"{hours(near.simulated_mean_wait_hours)}, against the real {hours(near.real_mean_wait_hours)}. "
        f"{file} has them, for you to confirm."
    )
    instruction = f"If your site has these rules, paste this into {place}, and replay again."
    return ShownSuggestion(finding, _evidence(rules), instruction, block, file, document)


def summarize_suggestion(suggestion: Suggestion) -> dict[str, Any]:
    rules = suggestion.rules
    return {
        "replay": _section(rules),
        "fidelity": asdict(suggestion.fidelity),
        "limits": [asdict(limit) for limit in rules.limits],
        "chains": [{"user": c.user, "jobs": c.jobs, "handovers": c.handovers} for c in rules.chains],
    }


def _section(rules: FoundRules) -> dict[str, Any]:
    return rules.section.model_dump(mode="json", exclude_defaults=True)


def _json_member(section: dict[str, Any]) -> str:
    lists = (
        f'  "{key}": [\n' + ",\n".join(f"    {json.dumps(entry)}" for entry in entries) + "\n  ]"
        for key, entries in section.items()
    )
    return '"replay": {\n' + ",\n".join(lists) + "\n}"


def _evidence(rules: FoundRules) -> TextTable:
    found = [
        (limit.handovers, limit.user, f"At most {counted(limit.most, limit.unit)}") for limit in rules.limits
    ]
    for user, count in Counter(chain.user for chain in rules.chains).items():
        own = [chain for chain in rules.chains if chain.user == user]
        rule = f"{counted(count, 'chain')} of {sum(chain.jobs for chain in own):,} jobs"
        found.append((sum(chain.handovers for chain in own), user, rule))
    found.sort(key=lambda each: -each[0])
    rows = [(user, rule, f"{handovers:,}") for handovers, user, rule in found[:MOST_GROUPS_SHOWN]]
    note = "Handovers: jobs that waited under the rule, and started just as the user's previous job ended."
    note += f" These are the first {len(rows)} of {len(found)}; summary.json has all." * (
        len(rows) < len(found)
    )
    return TextTable(
        "Evidence for the suggested limits and chains", ("User", "Rule", "Handovers"), rows, note
    )
