"""What `tfshards.memory` offers."""
