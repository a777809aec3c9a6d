"""Operators' directives: `giving` and undoing one, its `effects` on a cycle, and a `preview` of those."""
