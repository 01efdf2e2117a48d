"""From flags to one frozen configuration."""
