"""A directory for PYTHONPATH, whose `sitecustomize` offsets the wall clock of a process."""
