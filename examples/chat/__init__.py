"""Text generation out of one saved file: `build` writes it, and `chat` runs it."""
