"""The one prefix tree of a counted world, its batches, and the softmax over its branches."""
