"""Sources of images and labels, and targets of accepted labels."""
