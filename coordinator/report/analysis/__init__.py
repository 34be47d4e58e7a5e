"""What a sweep found, worked out from its checkpoint. Reports start from `answer.Analysis`."""
