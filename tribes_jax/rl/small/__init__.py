"""Training the small learners, at many seeds at once."""
