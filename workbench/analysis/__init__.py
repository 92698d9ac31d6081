"""Tables to tables: statistics, totals, findings and the summary."""
