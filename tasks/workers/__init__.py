"""What runs on Ray workers. It imports no Prefect, and torch only where it computes."""
