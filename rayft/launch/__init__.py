"""The driver: checks the input, gets a cluster and starts the workers."""
