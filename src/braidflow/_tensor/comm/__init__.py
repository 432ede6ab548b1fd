"""Process groups, transports and failure detection."""
