"""The usage report: where GPU-hours and money went, and what was wasted."""
