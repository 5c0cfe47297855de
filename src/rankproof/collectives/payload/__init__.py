"""What each rank sends, and what must come back."""
