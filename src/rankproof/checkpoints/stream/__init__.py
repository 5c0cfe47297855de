"""One pass over the data in constant memory, which feeds the checks, the seal and the merged file."""
