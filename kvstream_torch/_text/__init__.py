"""Between text and tokens: a prompt on its way in, and an answer on its way out."""
