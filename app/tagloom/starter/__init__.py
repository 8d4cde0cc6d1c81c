"""The built-in vocabulary, and the scoring of any label by its name alone."""

from tagloom.starter.vocabulary import STARTER_THRESHOLD, StarterVocabulary, load_starter_vocabulary

__all__ = ["STARTER_THRESHOLD", "StarterVocabulary", "load_starter_vocabulary"]
