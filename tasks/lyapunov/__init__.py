"""The job that computes Lyapunov exponents of images."""
