"""The aggregation contracts, done right. Needs numpy only."""
