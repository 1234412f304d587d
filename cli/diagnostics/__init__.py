"""The checks that `opl-cli doctor` runs. No check modifies the node."""
