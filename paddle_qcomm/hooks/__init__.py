"""The only code that replaces something of Paddle's or a Trainer's, and puts it back."""
