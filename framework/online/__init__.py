"""From prompts to rewarded rollouts."""
