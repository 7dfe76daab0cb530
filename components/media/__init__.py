"""Pictures, videos and sounds in, MP4 out."""
