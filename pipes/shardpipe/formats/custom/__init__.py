"""Running a public `Source`: a user's, or a built-in one over a format's own library."""
