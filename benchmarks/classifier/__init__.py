"""Any classifier of torchvision or timm, trained by epochs. It has no MLPerf entry."""
