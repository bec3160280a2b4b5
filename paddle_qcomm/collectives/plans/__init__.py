"""Who sends which piece to whom, and how much travels at once. Nothing here sends a tensor."""
