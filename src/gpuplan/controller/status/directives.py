"""The operators' directives, as the status lists them."""

from sqlalchemy import Engine

from gpuplan.controller.status.views import DirectiveView
from gpuplan.model.directives import Directive, JobInstruction
from gpuplan.model.units import Instant
from gpuplan.storage.directives import read_directives


def directives_in_force(engine: Engine, now: Instant) -> list[DirectiveView]:
    return [_view(each) for each in read_directives(engine).standing if each.is_in_force(now)]


def _view(directive: Directive) -> DirectiveView:
    instruction = directive.instruction
    return DirectiveView(
        id=directive.id,
        kind=instruction.kind,
        subject=instruction.subject,
        team=directive.team,
        text=str(instruction),
        note=directive.note,
        actor=directive.actor,
        given=directive.given,
        start=None if isinstance(instruction, JobInstruction) else instruction.start,
        end=None if isinstance(instruction, JobInstruction) else instruction.end,
    )
