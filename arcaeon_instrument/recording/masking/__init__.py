"""Finding secrets, by the name that they go under and by their shape. Every search takes linear time."""
