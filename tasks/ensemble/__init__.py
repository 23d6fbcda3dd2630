"""The job that sweeps random networks."""
