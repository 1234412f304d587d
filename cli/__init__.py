"""`opl-cli`. Each command imports its dependencies when it runs, to keep start-up fast."""
