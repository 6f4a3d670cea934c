"""The parts of the picture that `plots` draws. Only `points` can be imported without matplotlib."""
