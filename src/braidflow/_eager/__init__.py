"""The eager API: functions, modules, optimizers and schedulers."""
