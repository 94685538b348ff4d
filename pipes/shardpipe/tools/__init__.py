"""Looking at a plan: explain, profile, audit and the command line."""
