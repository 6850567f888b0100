"""The MLPerf Training rules as pure functions: MLLOG text in, a result out."""
