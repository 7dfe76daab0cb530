"""The server's HTTP side, which knows no session: guards, OpenAI's shapes, the folder store and the page."""
