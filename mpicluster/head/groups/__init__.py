"""A pool's jobs: what is known of each, what to do about them, and submitting them."""
