"""This package is the server's HTTP side: guards, OpenAI's shapes, the folder store and the page."""
