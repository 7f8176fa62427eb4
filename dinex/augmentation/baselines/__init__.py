"""The EDA, REP and C&R baselines."""
