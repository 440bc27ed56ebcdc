"""SparK masked-image pretraining of ResNet-50. It has no MLPerf entry."""
