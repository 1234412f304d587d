"""One classifier split into a tree of small models: its taxonomy, training and routing."""
