"""Any torchvision classifier, trained by epochs. It has no MLPerf entry."""
