"""Running a plan. It knows traits and protocols, and alone starts threads and processes."""
