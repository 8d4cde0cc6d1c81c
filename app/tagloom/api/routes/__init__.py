"""The routes. Each one parses its input, runs one function in a queue, and returns the result."""
