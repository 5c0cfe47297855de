"""`guard`: checks the collectives of a running job, and that its replicas stay equal."""
