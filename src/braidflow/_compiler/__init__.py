"""From `build` to one program for each rank. docs/architecture.md follows a step through it."""
