"""Parsing CSV, TSV and JSON Lines tables, and inferring the role of each column."""
