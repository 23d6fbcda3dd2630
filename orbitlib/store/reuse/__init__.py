"""What a night need not compute again."""
