"""What a job is: its settings, the files that list jobs, their inputs, and their schedules."""
