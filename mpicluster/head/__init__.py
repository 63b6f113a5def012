"""The scheduler's process: the policy, and the supervisor that carries it out."""
