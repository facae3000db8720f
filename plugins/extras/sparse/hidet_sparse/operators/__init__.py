"""The operators. A definition says what is computed, and may take quadratic time where its schedules take linear."""
