"""What runs a plan: ranks, epochs, state, threads and processes."""
