"""The old name of `Plan.as_text`, until the command has moved to that."""

from slicerl.plan.planner import Plan

as_text = Plan.as_text
