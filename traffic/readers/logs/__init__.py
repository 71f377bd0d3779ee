"""Reading flow logs and web servers' access logs."""
