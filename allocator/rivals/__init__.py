"""What `joule` is measured against, besides the papers."""
