"""The laws that a call obeys, and how the ranks test them together. Nothing here needs a framework or a network."""
