"""The pages, tables and charts that show usage, a replay, a size sweep, a plan or an estimate."""
