"""The enrichment roles: a server with a labelled pool, and the clients that draw its samples."""
