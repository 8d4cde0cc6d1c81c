"""What to write to which photo, for every target."""
