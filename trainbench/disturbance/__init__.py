"""Says when a measurement was disturbed: by other processes, a straggler, or a drift in speed."""
