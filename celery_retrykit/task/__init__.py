"""RetryTask, and carrying out a policy's decisions for it."""
