"""The guard's own thread on each rank, what those threads say to each other, and the launch of local ranks."""
