"""Both sides of an encounter: the learner's loop and context, and the neighbour's responder."""
