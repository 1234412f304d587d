"""The pages that need a login: the review queue, sources, events, samples and labels."""
