"""Ray: connects to a cluster, reserves resources, checks nodes and starts the workers."""
