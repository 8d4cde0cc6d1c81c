"""Tables and data set layouts: files that list images with their labels."""
