"""The processes of a sweep: launched here and supervised, or joined under another launcher."""
