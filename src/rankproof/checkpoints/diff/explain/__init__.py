"""What turns a tensor of A into that of B. Each explanation is tried on every element before it is given."""
