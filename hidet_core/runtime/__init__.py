"""What a build produces, and what runs it."""
