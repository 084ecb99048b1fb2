"""Users' own attention and MLP blocks, which --spec puts in the place of the built-in ones."""
