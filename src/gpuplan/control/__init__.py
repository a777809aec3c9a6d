"""The cycle, and the rival policies that share its signature."""
