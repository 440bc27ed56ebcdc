"""Fine-tuning BERT on SQuAD. It has no MLPerf entry."""
