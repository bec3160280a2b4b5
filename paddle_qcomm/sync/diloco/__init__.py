"""DiLoCo: islands train apart, and now and then average how far they have moved."""
