"""`write`: choosing a format, and writing resumable parts."""
