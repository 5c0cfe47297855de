"""What the description and the scanned bytes show, whatever the format."""
