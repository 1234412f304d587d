"""The simulator: real strategies, request handlers and engine; virtual time, links and boards."""
