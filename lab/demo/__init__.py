"""The scenario and data of `opl-cli demo`."""
