"""The processes: a supervisor, and the workers that answer predictions."""
