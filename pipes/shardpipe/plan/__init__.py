"""From the plan that a user built to one rank's: splitting among ranks and workers."""
