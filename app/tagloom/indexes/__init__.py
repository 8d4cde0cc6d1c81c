"""Vector and score indexes that are derived from the library and kept in step with it."""
