"""Domain adaptation: fine-tunes a trained model on a user's unlabeled images and videos."""
