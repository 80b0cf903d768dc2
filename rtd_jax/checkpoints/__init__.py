"""What a run stores in its workdir."""
