"""Ray's lifecycle and resources, and the executors that run training and sharded stages."""
