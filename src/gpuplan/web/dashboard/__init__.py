"""The pages that people read: drawn on the server, as HTML with inline SVG."""
