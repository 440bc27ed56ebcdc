"""BERT pretraining on Wikipedia."""
