"""The quick sweep: latency and throughput at fixed loads, outside MLPerf's scenarios."""
