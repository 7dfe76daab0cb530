"""This package reads what the user asks for: the prompt, the canvas, and conditioning such as keyframes."""
