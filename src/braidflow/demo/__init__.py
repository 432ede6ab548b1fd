"""`braidflow demo`: a GPT trained in parallel, through the public API alone."""
