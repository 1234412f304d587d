"""The cost of every command, route, client call and page, on small and on large inputs."""
