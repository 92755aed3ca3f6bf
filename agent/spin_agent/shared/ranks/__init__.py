"""Finding the rank that hangs or lags. The nodes collect `evidence`, and `findings.judge` is a pure function of it."""
