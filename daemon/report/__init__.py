"""Reports on the records of one node or a fleet, as an HTML page and as CSV files."""
