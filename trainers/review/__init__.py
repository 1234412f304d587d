"""What a person is asked to label: the queue's selection, likely mislabels, and previews."""
