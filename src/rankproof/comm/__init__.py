"""Small messages between ranks, over transports that may themselves be broken."""
