"""A module for each label format. A reader returns image records, with the boxes of every class."""
