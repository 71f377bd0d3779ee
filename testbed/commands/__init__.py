"""What each command does. This is the top layer: it joins all the others."""
