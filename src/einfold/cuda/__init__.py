"""The GPU engine: planner, compiler, launcher and kernels."""
