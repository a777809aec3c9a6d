"""The decision that `docs/explanation/decision.md` works through. `python -m tools.decision` draws it."""
