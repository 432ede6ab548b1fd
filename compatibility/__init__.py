"""Run OneFlow's own projects and tests on braidflow. docs/oneflow-projects.md shows the result."""
