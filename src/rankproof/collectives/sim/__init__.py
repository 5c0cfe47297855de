"""`--backend sim`: a cluster in one process, with faults that can be planted by name."""
