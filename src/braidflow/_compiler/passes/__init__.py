"""The passes from job to job, listed in `driver.py`, and the lowering of a job to a plan."""
