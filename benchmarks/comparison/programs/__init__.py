"""Programs for the baselines' environments. They import nothing from opl, and little else."""
