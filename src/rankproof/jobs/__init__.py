"""Starting, joining, watching and ending processes. Nothing here knows what the ranks are doing."""
