"""From `build` to one program for each rank. docs/walkthrough.md follows a step through it."""
