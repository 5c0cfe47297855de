"""One file a framework, behind the protocol in `protocol.py`. Importing this package imports no framework."""
