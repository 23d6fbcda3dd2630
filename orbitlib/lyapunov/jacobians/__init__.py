"""Jacobians as operators: the back ends that apply them, and the solver that uses them."""
