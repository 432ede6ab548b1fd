"""`scripts/gpu`: the CUDA tests and the race on one GPU, within a time limit.

`machine` says what is there, `budget` shares out the time, `cuda_tests` runs pytest, and `findings`
holds and writes what has been found. The race itself is that of the package above.
"""
