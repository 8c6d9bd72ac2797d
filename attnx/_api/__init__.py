"""The public attention calls, and the questions that a user can ask about them."""
