"""What would happen if the primary died now. Gathering facts is apart from judging them, and only reads."""
