"""Hook specifications, discovery, the registry, options and configuration."""
