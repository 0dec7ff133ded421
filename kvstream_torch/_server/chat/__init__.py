"""Chats: how each model family writes reasoning and tool calls, and how we read and force them."""
