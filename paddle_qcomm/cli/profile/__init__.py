"""`qcomm profile`: where a stock job's time goes, and what each config would gain."""
