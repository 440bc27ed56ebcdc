"""Any causal language model of transformers, with random weights. It has no MLPerf entry."""
