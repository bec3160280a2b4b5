"""The strategies that keep a model's replicas in step. They know no Trainer."""
