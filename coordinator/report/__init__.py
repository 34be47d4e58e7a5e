"""Tables, JSON, PDFs and the closing lines, from the checkpoint alone."""
