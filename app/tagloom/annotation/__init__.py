"""Image to ranked labels: options, response schemas, ranking, feedback overrides and `Tagger`."""
