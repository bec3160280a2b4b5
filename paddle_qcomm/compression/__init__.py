"""Which codec a gradient gets, error feedback, statistics, and the channel that joins them."""
