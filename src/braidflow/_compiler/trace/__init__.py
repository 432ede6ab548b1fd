"""Recording a job from Python code."""
