"""The commands, grouped by job. Each module lists its top-level commands in `COMMANDS`.

`opl-cli --help` imports every module here, so their module-level imports must be cheap. They do
not import each other: shared code belongs in `opl.cli`.
"""
