"""The kernels. Each module has one operation, or one way to run it, and then its planner."""
