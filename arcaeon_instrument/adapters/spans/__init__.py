"""What spans mean, wherever they come from: this process, a file or the network."""
