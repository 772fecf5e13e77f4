"""Training the refinement stage: render scenes, sample boxes in them, and boost ferns on their patches."""
