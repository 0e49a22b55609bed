"""What the files of a folder or an archive are to each other: clutter, splits, classes, lists of labels and sets."""
