"""Where the engine's sequences live while they run, and how the model is called on them."""
