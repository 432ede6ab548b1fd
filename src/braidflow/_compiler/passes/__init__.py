"""Turn a recorded job into one plan per rank."""
