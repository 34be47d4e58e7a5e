"""What every load on a Triton needs, whichever generator sends it: its input data, and watches on the server."""
