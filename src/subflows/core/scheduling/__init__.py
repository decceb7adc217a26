"""What a job waits for before it may work: a task, a slot, and room in its budgets. None of it knows a job."""
