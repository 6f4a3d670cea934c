"""Block-sparse contractions, apart from any device: which blocks exist, which meet, and the problem that they make."""
