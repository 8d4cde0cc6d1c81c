"""Vocabulary files: SKOS, Lightroom keyword lists and tables, to terms and back."""
