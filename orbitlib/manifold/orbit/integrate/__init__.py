"""Flows of vector fields: Runge–Kutta in torch and in C, and torchdiffeq."""
