"""Learning strategies: how a learner uses its neighbours' data to improve its served model."""
