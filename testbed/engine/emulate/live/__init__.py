"""What runs inside the seal: a supervisor, one sender, and an agent on each monitored host."""
