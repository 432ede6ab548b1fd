"""Jobs and scopes as protobuf messages."""
