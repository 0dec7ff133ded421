"""The HTTP server: OpenAI's protocol, and the chat formats of the model families."""
