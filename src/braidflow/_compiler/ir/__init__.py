"""Jobs, scopes and plans, as data."""
