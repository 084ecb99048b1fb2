"""What each kind of training gives the loop: its batches and its validation sets."""
