"""`Collector`: whole rollouts, with the policy in the caller or in the workers."""
