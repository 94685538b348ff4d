"""What a pass needs of the other ranks, and running one with none there."""
