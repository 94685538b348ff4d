"""Questions about a whole job, answered in one process."""
