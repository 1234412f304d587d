"""The installer. It runs before opl is installed, so it uses only the standard library."""
