"""What trainmark stores and reads back, and the statistics on it. Imports no torch."""
