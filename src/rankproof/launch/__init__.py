"""Starting ranks on this machine, recognising a launcher's job, and passing results between ranks."""
