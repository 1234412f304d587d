"""Enrichment from a labelled pool, after Gong et al., Delta (2024). No network I/O."""
