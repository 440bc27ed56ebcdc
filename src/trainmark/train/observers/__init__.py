"""The MLPerf log, metrics, progress and telemetry, which listen and never steer."""
