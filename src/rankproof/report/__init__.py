"""Views of a report: terminal, JSON, JUnit and HTML."""
